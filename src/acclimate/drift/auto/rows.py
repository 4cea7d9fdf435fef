"""Steps that only some images of a batch need. An exported graph can't skip any, and so runs them all."""

from collections.abc import Callable

import torch
from torch import Tensor


def needed(wanted: Tensor) -> bool:
    """Whether to run a step that changes nothing where `wanted` is zero."""
    return torch.compiler.is_exporting() or bool(wanted.any())


def on_rows(step: Callable[[Tensor], Tensor], batch: Tensor, chosen: Tensor) -> Tensor:
    """(N, C, H, W) `batch` with its `chosen` images, (N,), put through `step`. `batch` is left as it is."""
    if torch.compiler.is_exporting():
        return step(batch).where(chosen[:, None, None, None], batch)
    if not chosen.any():
        return batch
    return step(batch) if chosen.all() else batch.index_put((chosen,), step(batch[chosen]))
