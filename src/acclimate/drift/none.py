"""The frozen model: the baseline that every method is measured against."""

from types import MappingProxyType

from torch import Tensor

from acclimate.models.adapter import Adapter
from acclimate.models.settings import Settings


class Frozen(Adapter[Settings]):
    """Learns nothing."""

    method = "none"
    schema = Settings
    keeps_scale = True
    on_maps = MappingProxyType({})

    def _learn(self, batch: Tensor) -> Tensor:
        return self.network.logits(batch)
