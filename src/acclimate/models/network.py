"""Any classifier or segmenter seen as an encoder and a linear head."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models import head as heads
from acclimate.models import maps, precision, weights

_PART_BYTES = 26 * 2**20  # glibc maps, faults in and unmaps every tensor above 32 MB, which doubles a pass.


class Output(NamedTuple):
    """The encoder's features and what the head took in their place, (N, L), and the logits, (N, C).

    A segmenter's are maps, each at its own resolution: (N, L, h, w) and (N, C, h, w).
    """

    features: Tensor
    edited: Tensor
    logits: Tensor


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The device called `name`. "auto" and None pick CUDA where there is one."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AcclimateError(f"The device {str(name)!r} is not available here. Use cpu or auto.") from error


class Network:
    """A private, eval-mode copy of a classifier or segmenter, split at its final linear layer.

    Logits are always (N, C), or (N, C, h, w) if `dense`: a single logit z becomes the classes (−z/2, z/2),
    and a final softmax or sigmoid is left off. The split is found on the first batch, or by `trace`.
    """

    def __init__(
        self, module: nn.Module, *, head: str | None = None, device: str | torch.device | None = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise AcclimateError(f"The model is a {type(module).__name__}. Pass a torch.nn.Module.")
        first = next(module.parameters(), torch.empty(0))
        self.device = first.device if device is None else resolve_device(device)
        self.dtype = first.dtype
        self.fingerprint = weights.fingerprint(module)
        self._named_head = head
        self._trace: heads.Trace | None = None
        self._layers: dict[str, nn.Module] | None = None
        self._mixed = False
        self._arrange(module, channels_last=True)

    def _arrange(self, module: nn.Module, *, channels_last: bool) -> None:
        self._channels_last = channels_last
        with torch.inference_mode(False):
            self.module = weights.snapshot(module, self.fingerprint, self.device, channels_last=channels_last)

    def fork(self) -> "Network":
        """A copy whose layers can be changed freely. It shares the weights until `own` is called."""
        twin = copy.copy(self)
        with torch.inference_mode(False):
            twin.module, twin._layers = weights.share(self.module), None
        return twin

    def own(self, wanted: Callable[[nn.Module], bool]) -> dict[str, nn.Parameter]:
        """Give the layers that are `wanted` trainable parameters of their own, and return those by name."""
        owned: dict[str, nn.Parameter] = {}
        copies: dict[int, nn.Parameter] = {}  # tied weights stay tied
        for path, layer in self.module.named_modules():
            for name, value in list(layer.named_parameters(recurse=False)) if wanted(layer) else []:
                if id(value) not in copies:
                    copies[id(value)] = owned[f"{path}.{name}".lstrip(".")] = nn.Parameter(
                        value.detach().clone()
                    )
                setattr(layer, name, copies[id(value)])
        return owned

    def trace(self, example: Tensor) -> None:
        """Find the head, once, by running the first image of `example`."""
        if self._trace is not None:
            return
        # Two images, since networks that squeeze their output lose the batch axis of one.
        pair = example[:1].expand(2, *example.shape[1:])
        try:
            with precision.suspended(), precision.full(self.device):
                self._trace = heads.trace(self.module, self.place(pair), self._named_head)
        except RuntimeError:
            if not self._channels_last:
                raise
            # Code that calls `view` on a feature map only runs in the default memory format.
            self._arrange(self.module, channels_last=False)
            self.trace(example)
        else:
            if self.dtype == torch.float32 and precision.is_mixed(self.device):
                self._mix(pair)

    @torch.no_grad()
    def _mix(self, pair: Tensor) -> None:
        """Turn mixed precision on, unless the network uses an operator that has no bfloat16."""
        if self.head_name is not None:
            precision.keep_full(self.head)
        self._mixed = True
        try:
            self._run(pair)
        except (RuntimeError, TypeError, IndexError):
            self._mixed = False

    def _run(self, batch: Tensor) -> Tensor:
        with precision.mixed(self.device) if self._mixed else nullcontext():
            return heads.unwrap(self.module(self.place(batch)))

    @property
    def traced(self) -> heads.Trace:
        """What `trace` found."""
        assert self._trace is not None, "trace() comes first"
        return self._trace

    @property
    def layers(self) -> dict[str, nn.Module]:
        """The layers by name, in the order in which they run."""
        if self._layers is None:
            self._layers = {name: self.module.get_submodule(name) for name in self.traced.order}
        return self._layers

    @property
    def dense(self) -> bool:
        """Whether the network labels every pixel. False until it is traced."""
        return self._trace is not None and self._trace.dense

    @property
    def head_name(self) -> str | None:
        """The final linear layer's name, or None if the network has none."""
        return self.traced.head

    @property
    def num_classes(self) -> int:
        """C. A single logit counts as two classes."""
        shape = self.traced.shape
        return max((2, *(shape[:-2] if self.dense else shape)))

    @property
    def head(self) -> nn.Module:
        """The final linear layer."""
        if self.head_name is None:
            raise AcclimateError(
                "This method needs the model's final linear layer, and no Linear or convolution "
                "gives the class scores. Use the method auto, which needs none."
            )
        return self.module.get_submodule(self.head_name)

    @property
    def head_weight(self) -> Tensor:
        """W, (C, L)."""
        return _two_sided(heads.matrix(self.head).T).T.float()

    def place(self, batch: Tensor) -> Tensor:
        """A copy of `batch` as the network takes it. Being a copy, it is safe from in-place layers."""
        layout = torch.channels_last if self._channels_last and batch.ndim == 4 else torch.contiguous_format
        dtype = self.dtype if batch.is_floating_point() else batch.dtype
        return batch.to(self.device, dtype, memory_format=layout, copy=True)

    def __call__(self, batch: Tensor) -> Tensor:
        """The logits of `batch`, with gradients where they are on."""
        self.trace(batch)
        if self.traced.squashed:
            return self.split(batch).logits
        # Not `len`, which would fix the batch size of an export.
        return self._logits(self._run(batch), batch.shape[0])

    def _logits(self, output: Tensor, count: int) -> Tensor:
        if self.dense:
            return _two_sided(maps.as_logits(output, count, self.traced.map_squash))
        return _two_sided(output.reshape(count, -1).float())

    @torch.no_grad()
    def logits(self, batch: Tensor) -> Tensor:
        """The logits of `batch` by the stored statistics, without gradients."""
        return self.in_parts(self, batch)

    def in_parts(self, call: Callable[..., Tensor], batch: Tensor, *beside: Tensor) -> Tensor:
        """`call(batch, *beside)`, on each of the `parts`. No row's result may depend on another's."""
        results = [call(*part) for part in self.parts(batch, *beside)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def parts(self, batch: Tensor, *beside: Tensor) -> list[tuple[Tensor, ...]]:
        """Split the rows of `batch` and `beside` into as many parts as a CPU runs fastest."""
        self.trace(batch)
        if self.device.type != "cpu" or torch.compiler.is_exporting():
            return [(batch, *beside)]
        count = min(
            math.ceil(batch.numel() * self.traced.swell / _PART_BYTES), len(batch) // torch.get_num_threads()
        )
        return list(zip(*(each.tensor_split(max(count, 1)) for each in (batch, *beside)), strict=True))

    def split(self, batch: Tensor, edit: Callable[[Tensor], Tensor] | None = None) -> Output:
        """Features and logits. `edit` maps (..., L) features to new ones before the head sees them."""
        self.trace(batch)
        head = self.head
        axis = 1 if isinstance(head, nn.Conv2d) else -1
        seen: dict[str, Tensor] = {}

        def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            seen["features"] = features = inputs[0].movedim(axis, -1)
            with precision.full(self.device):
                seen["edited"] = edit(features.float()).to(self.dtype) if edit else features
            return seen["edited"].movedim(-1, axis)

        def after(_: nn.Module, __: Any, output: Tensor) -> None:
            seen["raw"] = output

        with head.register_forward_pre_hook(before), head.register_forward_hook(after):
            output = self._run(batch)
        logits = self._logits(seen["raw"] if self.traced.squashed else output, batch.shape[0])
        if self.dense:
            return Output(
                seen["features"].movedim(-1, 1).float(), seen["edited"].movedim(-1, 1).float(), logits
            )
        # A head that runs at every position, and is pooled afterwards, has the mean for its feature.
        features, edited = (
            value.reshape(batch.shape[0], -1, value.shape[-1]).float().mean(1)
            for value in (seen["features"], seen["edited"])
        )
        return Output(features, edited, logits)

    def present(self, logits: Tensor) -> Tensor:
        """Our logits in the shape that the model itself returns."""
        shape = self.traced.shape
        if self.dense:
            single = logits[:, 1] - logits[:, 0] if shape[:-2] in ((), (1,)) else logits
            return single.reshape(len(logits), *shape[:-2], *logits.shape[2:])
        if shape[:1] in ((), (1,)):
            logits = logits[:, 1] - logits[:, 0]
        return logits.reshape(len(logits), *shape)


def _two_sided(scores: Tensor) -> Tensor:
    return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores
