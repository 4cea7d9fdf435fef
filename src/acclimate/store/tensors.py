"""safetensors files named by their SHA-256, so that versions share what did not change."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from acclimate.errors import AcclimateError
from acclimate.store.atomic import make_folders, replacing
from acclimate.store.records import TENSORS, Damaged, checksum, read_bytes

if TYPE_CHECKING:
    from torch import Tensor


def file_name(digest: str) -> str:
    return f"{TENSORS}/{digest}.safetensors"


def encode(name: str, tensors: Mapping[str, Tensor]) -> bytes:
    import torch
    from safetensors.torch import save

    # safetensors refuses tensors that share memory, as tied weights do, so each gets its own.
    copies = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    for key, tensor in copies.items():
        if not tensor.isfinite().all():
            raise AcclimateError(
                f"The tensor {key!r} of {name!r} holds NaN or infinity, so nothing was saved. "
                "Check the weights and the inputs that produced it."
            )
    return save(copies)


def put(folder: Path, digest: str, data: bytes) -> None:
    """Store a file, unless an intact copy is there already."""
    with suppress(Damaged):
        if read_bytes(folder, file_name(digest)) == data:
            return
    make_folders(folder / TENSORS)
    with replacing(folder / file_name(digest)) as file:
        file.write(data)


def verified(folder: Path, digest: str) -> bytes:
    data = read_bytes(folder, file_name(digest))
    if checksum(data) != digest:
        raise Damaged(folder, file_name(digest), "does not match its checksum")
    return data


def get(folder: Path, digest: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return dict(sorted(load(verified(folder, digest)).items()))
    except SafetensorError as error:
        raise Damaged(folder, file_name(digest), "is not a safetensors file") from error
