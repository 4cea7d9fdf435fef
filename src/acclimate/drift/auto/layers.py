"""The layers whose statistics can be set right, and the moments that they had on the source images.

A BatchNorm layer stores the mean and variance of its input. For LayerNorm and GroupNorm, whose output is
taken instead, only calibration images can tell.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.models import precision
from acclimate.models.network import Network

Edit = Callable[["Site", Tensor], Tensor]

_DEPTH = 0.9  # The deepest layers hold only what an image shows, and must stay free to say so.
_POSITIONS = 256  # enough of a large feature map to measure it by


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the network where activations, (N, C, ...), are measured and corrected."""

    name: str
    layer: nn.Module
    stored: bool  # the layer is a BatchNorm


def find_sites(network: Network) -> list[Site]:
    """The normalisation layers in the order in which they run, without a classifier's deepest."""
    sites = []
    for name, layer in network.layers.items():
        # By its buffers, since the frozen BatchNorms of torchvision and timm are no subclasses.
        stored = isinstance(getattr(layer, "running_var", None), Tensor)
        if isinstance(layer, nn.modules.instancenorm._InstanceNorm) or name in network.traced.repeated:
            continue
        if stored or isinstance(layer, nn.LayerNorm | nn.GroupNorm):
            sites.append(Site(name, layer, stored))
    return sites if network.dense else sites[: max(1, int(_DEPTH * len(sites)))]


def trusted(calibration: Mapping[str, Tensor], sites: Sequence[Site], enough: int) -> Mapping[str, Tensor]:
    """`calibration`, unless it has fewer than `enough` images and most `sites` store statistics instead."""
    count = round(float(calibration["counts"].sum())) if calibration else 0
    return {} if count < enough and 2 * sum(site.stored for site in sites) >= len(sites) else calibration


def references(network: Network, calibration: Mapping[str, Tensor]) -> dict[Site, Tensor]:
    """The source images' mean and variance, (2, C), at each site where they are known."""
    found = {}
    for site in find_sites(network):
        layer: Any = site.layer
        if f"moments.{site.name}" in calibration:
            found[site] = calibration[f"moments.{site.name}"].to(network.device)
        elif site.stored:
            found[site] = torch.stack([layer.running_mean, layer.running_var]).float()
    return found


def moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean and variance, (N, C), of (N, C, ...) `values`."""
    if len(values) == 1 and values.ndim == 4 and values.dtype == torch.float32:
        # A camera's single frame: one kernel in place of five, since their overhead is most of the cost.
        mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
        return mean[None], variance[None]
    values = values.flatten(2) if values.ndim > 2 else values[..., None]
    if values.shape[2] >= 2 * _POSITIONS:
        # An odd step does not fall in with the period of a strided layer or a JPEG block.
        values = values[..., :: values.shape[2] // _POSITIONS | 1]
    values = values.float()
    mean = values.mean(2)
    return mean, (values * values).mean(2).addcmul_(mean, mean, value=-1)


@contextmanager
def editing(sites: Iterable[Site], edit: Edit) -> Iterator[None]:
    """Inside, the activations at each site pass through `edit`, outside mixed precision."""
    hooks = [_attach(site, edit) for site in sites]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _attach(site: Site, edit: Edit) -> Any:
    def edited(values: Tensor) -> Tensor:
        with precision.full(values.device):
            return edit(site, values)

    if site.stored:
        return site.layer.register_forward_pre_hook(lambda _, inputs: edited(inputs[0]))

    def after(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        # timm and transformers have LayerNorms that take and give channels first.
        last = isinstance(layer, nn.LayerNorm) and output.shape[-1] == layer.normalized_shape[-1]
        axis = -1 if last else 1
        return edited(output.movedim(axis, 1)).movedim(1, axis)

    return site.layer.register_forward_hook(after)


class SourceMoments:
    """Measures the moments of calibration images at every site."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}

    def __call__(self, site: Site, values: Tensor) -> Tensor:
        mean, variance = (each.double() for each in moments(values))
        sums = torch.stack([mean, variance + mean**2]).sum(1)
        self._sums[site.name] = self._sums.get(site.name, 0) + sums
        self._rows[site.name] = self._rows.get(site.name, 0) + len(values)
        return values

    def tensors(self) -> dict[str, Tensor]:
        """For each site, (2, C): the mean and the variance."""
        found = {}
        for name, sums in self._sums.items():
            mean, square = sums / self._rows[name]
            found[f"moments.{name}"] = torch.stack([mean, (square - mean**2).clamp_min(0)]).float()
        return found
