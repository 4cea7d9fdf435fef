"""How much of a measured shift to believe.

In units of the source's deviation, let μ and V be a channel's mean and variance over some recent images.
Their shift is θ = (μ, log V / √2), and its size s is the mean of ‖θ‖² over a layer's channels. Classes
differ too, so a stream of few classes is shifted without any drift: by about κ·B, where κ is its
concentration and B the variance between images. With o = κ / (1 − κ), a shift is trusted with

    t = max(0, 1 − c(o)·o·B / s)

The caution c grows with o, because a model's mistakes make few classes look more varied than they are.

The whole stream's shift is shrunk towards none. Each image's own, measured on the images that look like it,
is then shrunk towards the stream's or towards none, whichever is nearer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_CAUTION, _MOST_CAUTION = 0.15, 3.0
_TELLING = 0.033  # the o at which the caution has grown by 1
_MANY = 100  # classes
_FLOOR = 0.002  # a shift that a network's own training images can show
_UNSEEN_SPREAD = 0.15  # the part of B that lies in the variances, which is not measured
_LEAST_VARIANCE = 0.003  # bounds the gain at about 18


class Layout:
    """Sites whose channels lie side by side in the last axis."""

    def __init__(self, widths: Sequence[int], device: torch.device) -> None:
        self._widths = torch.tensor(widths, dtype=torch.int64, device=device)
        self._owners = torch.repeat_interleave(self._widths)
        self._single = len(widths) == 1

    def mean(self, values: Tensor) -> Tensor:
        """From one value a channel to each site's mean."""
        if self._single:
            return values.mean(1, keepdim=True)
        if torch.compiler.is_exporting():  # ONNX has no reduction by segments.
            sites = torch.arange(len(self._widths), device=values.device)
            return values @ (self._owners[:, None] == sites).float() / self._widths
        lengths = self._widths.expand(len(values), -1).contiguous()
        return torch.segment_reduce(values, "mean", lengths=lengths, axis=1, unsafe=True)

    def repeat(self, values: Tensor) -> Tensor:
        """From one value a site to one a channel."""
        return values if self._single else values.index_select(-1, self._owners)

    def size(self, shifts: Tensor) -> Tensor:
        """s, (N, sites), of θ, (2, N, channels)."""
        return self.mean(shifts.square().sum(0))


class Belief(NamedTuple):
    """Row N of `shift` and `spread` is the whole stream's."""

    centre: Tensor  # (N, channels): the μ to take away
    gain: Tensor  # (N, channels): V^(−½)
    size: Tensor  # (N, sites): the s of that correction
    shift: Tensor  # (N + 1, sites): s
    spread: Tensor  # (N + 1, sites): B
    opened: Tensor  # (sites,): see `_gate`


def credence(concentration: Tensor, classes: int) -> Tensor:
    """The share of a concentration that is taken to come from the stream's classes.

    Among very many classes, what is left of a drift tilts the predictions towards whole families of them.
    That gives a small κ, where a real run of one class gives a large one.
    """
    return (concentration + _MANY / classes).clamp_max(1)


def risk(concentration: Tensor, classes: int) -> Tensor:
    """The shift that classes and chance can explain, in units of B, for a κ of shape (N + 1, sites).

    The result is c(o)·o, and then one more row: the stream's, at the greatest caution, for the gate.
    """
    odds = concentration / (1 - concentration).clamp_min(1e-4)
    counted = odds * credence(odds, classes)
    caution = (_LEAST_CAUTION + (counted / _TELLING) ** 2).clamp_max(_MOST_CAUTION)
    return torch.cat([caution * counted, _MOST_CAUTION * odds[-1:]])


def believe(
    layout: Layout, mean: Tensor, square: Tensor, between: Tensor, risks: Tensor, opened: Tensor | float
) -> Belief:
    """Shrink N images' shifts, and the stream's in row N.

    `mean` and `square` are the channels' moments. `between`, the mean of the images' squared means, and
    `risks` have one value a site. `opened` is the gate at the site before these.
    """
    offset = mean.square()
    found = torch.stack([mean, (square - offset).clamp_min_(_LEAST_VARIANCE).log_().mul_(0.5**0.5)])
    shift, spread = layout.size(found), between - layout.mean(offset) + _UNSEEN_SPREAD
    explained = risks[:-1] * spread

    stream_trust = _trust(shift[-1], explained[-1])
    opened = _gate(shift[-1], risks[-1] * spread[-1]).clamp_min(opened)
    own, common = found[:, :-1], found[:, -1:] * layout.repeat(stream_trust)
    from_common = layout.size(own - common)
    start = common * layout.repeat(from_common < shift[:-1])
    trusted = _trust(from_common.minimum(shift[:-1]), explained[:-1])
    chosen = start.lerp(own, layout.repeat(trusted)).mul_(layout.repeat(opened))
    return Belief(chosen[0], chosen[1].mul(-(0.5**0.5)).exp_(), layout.size(chosen), shift, spread, opened)


def change(shift: Tensor, spread: Tensor, before: Tensor, after: Tensor) -> float:
    """About how large a shift other risks would add to a correction, or (below 0) take from it."""
    if not shift.numel():
        return 0.0
    shares = []
    for risks in (before, after):
        trusted = _trust(shift, risks[:-1] * spread)
        shares.append(trusted[:-1].maximum(trusted[-1]) * _gate(shift[-1], risks[-1] * spread[-1]))
    gap = shares[1] - shares[0]
    return float((gap * gap.abs() * shift[:-1]).sum()) / gap.numel()


def _trust(shift: Tensor, explained: Tensor) -> Tensor:
    return (1 - explained / shift.clamp_min(1e-12)).clamp_min_(0)


def _gate(shift: Tensor, explained: Tensor) -> Tensor:
    """Nothing is corrected before the first site at which the whole stream has shifted beyond doubt."""
    opened = _trust(shift, explained + _FLOOR).mul_(2).clamp_max_(1)
    if torch.compiler.is_exporting():  # ONNX has no running maximum.
        return opened.expand(len(opened), -1).tril().amax(1)
    return opened.cummax(0).values
