"""A site's labelled images, as features. They stay in memory and at the site."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acclimate.api.sites.backbone import Backbone
from acclimate.api.sites.cache import embedding
from acclimate.api.sites.record import MAX_IMAGES
from acclimate.errors import AcclimateError
from acclimate.images.batches import iter_batches
from acclimate.images.inputs import Inputs, iter_items, natural_key, survey

Progress = Callable[[int], object]

_BATCH = 32


@dataclass(frozen=True, eq=False)
class Examples:
    """(N, D) `features` and (N,) `labels`, and what was left out: names without a label, and failures."""

    features: Tensor
    labels: Tensor
    embedded: int = 0  # how many were not in the cache
    unlabelled: Sequence[str] = ()
    failures: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        """A summary, fit for JSON."""
        return {
            "images": len(self.labels),
            "classes_seen": len(self.labels.unique()),
            "embedded": self.embedded,
            "unlabelled": len(self.unlabelled),
            "first_unlabelled": next(iter(self.unlabelled), None),
            "failed": len(self.failures),
            "failures": list(self.failures[:10]),
        }


def read_examples(
    images: Inputs, classes: Sequence[str], backbone: Backbone, *, cache: bool, progress: Progress
) -> Examples:
    """Embed the images that a folder's name or a list's label puts in one of `classes`."""
    items = list(islice(iter_items(images, classes), MAX_IMAGES + 1))
    where = f"'{images}'" if isinstance(images, str | os.PathLike) else "The input"
    if len(items) > MAX_IMAGES:
        raise AcclimateError(f"{where} holds over {MAX_IMAGES:,} images. Train on a part of them.")
    labelled = [item for item in items if item.label is not None]
    if not labelled:
        raise AcclimateError(
            f"{where} holds no labelled images. Put them in folders named after the site's classes, such as "
            f"'{classes[0]}', or name a CSV list with a label column."
        )
    progress(len(items) - len(labelled))
    index: dict[str | None, int] = {name: position for position, name in enumerate(classes)}
    features, labels, failures = [], [], []
    with embedding(backbone, cache=cache) as embed:
        for batch in iter_batches(labelled, backbone.preprocessing, _BATCH):
            outcomes = list(zip(batch.items, batch.errors, strict=True))
            labels += [index[item.label] for item, error in outcomes if error is None]
            failures += [f"{item.name}: {error}" for item, error in outcomes if error is not None]
            if len(batch.tensor):
                features.append(embed(batch.tensor))
            progress(len(batch.items))
    if not labels:
        raise AcclimateError(f"{where} holds no labelled image that can be read. {failures[0]}")
    unlabelled = [item.name for item in items if item.label is None]
    return Examples(torch.cat(features), torch.tensor(labels), embed.computed, unlabelled, failures)


def classes_in(sources: Sequence[Path]) -> list[str]:
    """The names of the sub-folders that hold images, and the labels of lists, in all of `sources`."""
    names: set[str | None] = set()
    for source in sources:
        survey([source])
        folders = [each.name for each in source.iterdir() if each.is_dir()] if source.is_dir() else []
        for item in iter_items([source]):
            inside = Path(item.name).relative_to(source).parts[0] if folders else None
            names.add(inside if inside in folders else item.unmatched_label)
    return sorted((name for name in names if name), key=natural_key)
