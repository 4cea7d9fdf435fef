"""A learnt model's tensors in its folder, and the network that they stand for."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.api.cards import ModelCard
from acclimate.api.learning.knowledge import Knowledge
from acclimate.api.loading import trace
from acclimate.incremental import method_named
from acclimate.incremental.auto.extension import Extension
from acclimate.incremental.method import Method, State
from acclimate.models.network import Network
from acclimate.store import Folder

_ONLY_TO_LEARN = ("learnt.sums",)


def write(folder: Folder, knowledge: Knowledge, weights: Mapping[str, Tensor] | None, note: str) -> int:
    """Save a version. Each part of the state is a file, which later versions share until it changes.

    `weights` are the backbone's, or None for those that the folder has.
    """
    parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, value in knowledge.state.items():
        parts[f"learnt.{name.partition('.')[0]}"][name] = value
    record = knowledge.record.model_copy(update={"files": sorted(parts)})
    card = knowledge.card.model_copy(update={"learnt": record})
    tensors = {**parts, "calibration": knowledge.calibration, "seen": {"images": knowledge.seen}}
    if weights is not None and not card.hub:
        tensors["weights"] = weights
    keep = ["weights"] if weights is None else []
    return folder.write(card.kind, card.model_dump(mode="json"), tensors, note, keep=keep)


def read(folder: Folder, version: int) -> Knowledge:
    """All that it takes to learn more."""
    card = ModelCard.read(folder, version)
    calibration, seen = folder.tensors("calibration", version), folder.tensors("seen", version)["images"]
    return Knowledge(card, _state(folder, version, card, ()), calibration, seen)


def method_of(
    card: ModelCard, module: nn.Module, device: torch.device, settings: Mapping[str, Any]
) -> Method[Any]:
    """The card's method, on its backbone `module`, with `settings` in place of the stored ones."""
    assert card.learnt is not None
    settings = card.learnt.settings | dict(settings)
    if not card.learnt.own_ids:
        return method_named(card.learnt.method)(module, device, settings)
    own = Network(module, head=card.head, device=device)
    trace(own, card.preprocessing)
    return Extension(own, settings)


def learnt_network(folder: Folder, version: int, module: nn.Module, device: torch.device) -> Network:
    """The network of one version, whose backbone is `module`."""
    card = ModelCard.read(folder, version)
    return method_of(card, module, device, {}).network(_state(folder, version, card, _ONLY_TO_LEARN))


def _state(folder: Folder, version: int, card: ModelCard, skipped: tuple[str, ...]) -> State:
    parts = [name for name in card.learnt.files if name not in skipped] if card.learnt else []
    return {name: value for each in parts for name, value in folder.tensors(each, version).items()}
