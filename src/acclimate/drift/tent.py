"""Tent (Wang et al., ICLR 2021)."""

import torch
from torch import Tensor

from acclimate.drift.training import ON_MAPS, Trained, TrainingSettings, follow, is_norm
from acclimate.models.losses import entropy


class Tent(Trained[TrainingSettings]):
    """Trains the normalisation parameters to lower the mean entropy of the predictions."""

    method = "tent"
    schema = TrainingSettings
    on_maps = ON_MAPS

    def _build(self, example: Tensor) -> None:
        self._train(is_norm)

    @torch.enable_grad()
    def _learn(self, batch: Tensor) -> Tensor:
        logits = follow(self.network, batch)
        self._descend(entropy(logits).mean(), len(batch))
        return logits
