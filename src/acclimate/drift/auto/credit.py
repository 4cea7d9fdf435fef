"""Spread extra runs of the network evenly over a stream, whatever the size of its batches."""

import torch
from torch import Tensor


class Credit:
    """The runs that have been earned and not yet made. `value` stays on the CPU, and is never altered."""

    def __init__(self) -> None:
        self.value = torch.zeros(())

    def earn(self, runs: float) -> int:
        """Add `runs`. Returns the whole runs that are due."""
        self.value = self.value + runs
        return int(self.value)

    def spend(self, runs: int) -> None:
        self.value = self.value - runs

    def limit(self, most: float) -> None:
        """Let what is saved up beyond `most` lapse."""
        self.value = self.value.clamp_max(most)

    def take(self, rate: float, batch: Tensor) -> Tensor:
        """Earn `rate` for each row of `batch`, and spend all that is due on evenly spaced rows."""
        count = min(self.earn(rate * len(batch)), len(batch))
        self.spend(count)
        return torch.arange(count, device=batch.device) * len(batch) // max(count, 1)
