"""Batch statistics, or BN-1 (Schneider et al., NeurIPS 2020)."""

from torch import Tensor

from acclimate.drift.adapter import Adapter, Settings
from acclimate.drift.batchnorm import statistics
from acclimate.drift.training import follow


class Norm(Adapter[Settings]):
    """BatchNorm layers use each batch's own mean and variance. A network without any stays frozen."""

    method = "norm"
    schema = Settings

    def _tensors(self) -> dict[str, Tensor]:
        return statistics(self.network)

    def _learn(self, batch: Tensor) -> Tensor:
        return follow(self.network, batch)
