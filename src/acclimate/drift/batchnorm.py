"""BatchNorm layers that follow the stream instead of the training set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from acclimate.models.network import Network

SMALL_BATCH = 16  # fewer images than this say too little about the stream to be normalised on their own
WINDOW = 64  # images that the stored statistics span


def batchnorm_layers(network: Network) -> dict[str, _BatchNorm]:
    """The BatchNorm layers that hold statistics, in the order in which they run."""
    layers = {name: network.module.get_submodule(name) for name in network.traced.order}
    return {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None
    }


def statistics(network: Network) -> dict[str, Tensor]:
    """The stored means and variances, by name."""
    return {
        f"{name}.{kind}": getattr(layer, kind)
        for name, layer in batchnorm_layers(network).items()
        for kind in ("running_mean", "running_var")
    }


@contextmanager
def batch_statistics(network: Network, count: int, *, remember: bool = True) -> Iterator[None]:
    """Inside, `network` normalises a batch of `count` images by that batch's own statistics.

    With `remember` the stored statistics, which `predict` uses, move towards them. A small batch is
    normalised by the stored statistics, after moving them. The layers themselves stay in place, since some
    (timm's BatchNormAct2d) also hold the activation.
    """
    rate = min(1.0, count / WINDOW) if remember else 0.0
    with ExitStack() as stack:
        for layer in batchnorm_layers(network).values():
            if count >= SMALL_BATCH:
                layer.training, layer.momentum = True, rate
                stack.callback(setattr, layer, "training", False)
            elif remember:
                stack.enter_context(layer.register_forward_pre_hook(partial(_follow, rate)))
        yield


@torch.no_grad()
def _follow(rate: float, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    assert isinstance(layer.running_mean, Tensor) and isinstance(layer.running_var, Tensor)
    variance, mean = torch.var_mean(inputs[0], [0, *range(2, inputs[0].ndim)], correction=0)
    gap = mean - layer.running_mean
    layer.running_mean = layer.running_mean + rate * gap
    layer.running_var = layer.running_var.lerp(variance, rate) + rate * (1 - rate) * gap.square()
