"""Steps that only some images of a batch need.

An exported graph can't skip any, and so runs them all. So does a GPU, where asking would stall its queue.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.images.on_device import upload


def needed(wanted: Tensor) -> bool:
    """Whether to run a step that changes nothing where `wanted` is zero."""
    return not _readable(wanted) or bool(wanted.any())


def on_rows(step: Callable[[Tensor], Tensor], batch: Tensor, chosen: Tensor) -> Tensor:
    """(N, C, H, W) `batch` with its `chosen` images, (N,), put through `step`. `batch` is left as it is."""
    if not _readable(chosen):
        return step(batch).where(upload(chosen, batch.device)[:, None, None, None], batch)
    if not chosen.any():
        return batch
    return step(batch) if chosen.all() else batch.index_put((chosen,), step(batch[chosen]))


def _readable(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_exporting()
