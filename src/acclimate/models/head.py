"""Find a network's final linear layer by watching it run."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models import maps


class Trace(NamedTuple):
    """What one forward pass showed."""

    head: str | None
    # Of one image's output: (C,), (1,), () or (C, 1, 1); if dense, (C, h, w) or (h, w).
    shape: tuple[int, ...]
    squashed: bool  # the network ends in a softmax or sigmoid of the head's output
    order: tuple[str, ...]  # the layers that ran, first to last
    repeated: frozenset[str]  # those that ran more than once, or on something other than the whole batch
    shapes: Mapping[str, tuple[int, ...]]  # of one image's output, for each layer that returns a tensor
    swell: float  # the bytes of the largest output of any layer, for each number of the input
    dense: bool = False  # the output is a class map
    map_squash: maps.Squash = None


def unwrap(output: Any) -> Tensor:
    """The scores in what a model returned: a tensor, a record with `logits` or `out`, or a tuple."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", output))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise AcclimateError(
            f"The model returned a {type(output).__name__} with no logits. "
            "Wrap it in a module that returns class scores for each image, or for each pixel."
        )
    return output


def is_linear(layer: nn.Module) -> bool:
    """Whether `layer` is a matrix product over channels: a Linear, or a dense 1×1 convolution."""
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size == (1, 1) and layer.groups == 1
    return isinstance(layer, nn.Linear)


def matrix(layer: nn.Module) -> Tensor:
    """The (outputs, inputs) weights of a linear layer. A wider kernel's are its response to a flat map."""
    assert isinstance(layer.weight, Tensor)
    return layer.weight.sum((2, 3)) if layer.weight.ndim == 4 else layer.weight


def trace(module: nn.Module, example: Tensor, head: str | None) -> Trace:
    """Run `example` through `module`. Its head is the last linear layer that is as wide as its output."""
    order: dict[str, None] = {}
    repeated: set[str] = set()
    linear: dict[str, Tensor] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    sizes = [example.nbytes]

    def watch(name: str) -> Any:
        def record(layer: nn.Module, _: Any, output: Any) -> None:
            if name in order or (isinstance(output, Tensor) and output.shape[:1] != example.shape[:1]):
                repeated.add(name)
            order[name] = None
            if isinstance(output, Tensor):
                shapes[name] = tuple(output.shape[1:])
                sizes.append(output.nbytes)
            if is_linear(layer):
                linear.pop(name, None)
                linear[name] = output.clone()

        return record

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(watch(name)))
        output = unwrap(module(example))

    shape, swell = tuple(output.shape[1:]), max(sizes) / max(example.numel(), 1)
    if maps.is_map(example, output):
        if not output.is_floating_point():
            raise AcclimateError(
                f"The model returns a map of {output.dtype}, and adapting needs scores. "
                "Leave its last step, the argmax or threshold, off."
            )
        with torch.no_grad():
            scores = maps.as_logits(output, len(example), None)
            head, squash = maps.find_head(module, list(order), lambda: unwrap(module(example)), scores, head)
        return Trace(head, shape, False, tuple(order), frozenset(repeated), shapes, swell, True, squash)
    if output.shape[:1] != example.shape[:1] or any(side != 1 for side in shape[1:]):
        raise AcclimateError(
            f"The model turned {len(example)} images into an output of shape {tuple(output.shape)}. "
            "Acclimate needs class scores: (N, C) from a classifier, or (N, C, H, W) from a segmenter."
        )
    scores = output.reshape(len(example), -1)
    fitting = [name for name in linear if len(matrix(module.get_submodule(name))) == scores.shape[1]]
    if head is None:
        head = fitting[-1] if fitting else None
    elif head not in fitting:
        raise AcclimateError(
            f"The head {head!r} is not a linear layer or 1×1 convolution with {scores.shape[1]} outputs "
            f"that the model runs. Layers that are: {', '.join(fitting[-10:]) or 'none'}."
        )
    squashed = head is not None and _squashes(linear[head], scores)
    return Trace(head, shape, squashed, tuple(order), frozenset(repeated), shapes, swell)


def _squashes(raw: Tensor, scores: Tensor) -> bool:
    if raw.numel() != scores.numel():
        return False
    raw = raw.reshape_as(scores)
    return torch.allclose(raw.softmax(1), scores) or torch.allclose(raw.sigmoid(), scores)
