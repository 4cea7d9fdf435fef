"""Move each layer's activations back towards the source's moments, as far as the evidence allows.

In units of the source's deviation, let μ and V be a channel's mean and variance over the recent images that
look like this one. The layer's shift is s = mean over channels of (μ² + ½·log² V). Classes differ too, so a
stream of few classes is shifted without any drift: by about κ·B, where κ is its concentration and B the variance
between images. With o = κ / (1 − κ), the layer is trusted with

    t = max(0, 1 − c(o)·o·B / s)

and corrected by x ← (x − t·μ)·V^(−t/2). The caution c grows with o, because the model's mistakes make a stream of
few classes look more varied than it is.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.layers import Site, along_channels, editing, moments
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.models.network import Network

_LEAST_CAUTION, _CAUTION_SLOPE, _MOST_CAUTION = 0.1, 12.0, 2.0
_FLOOR = 0.003  # a shift that a network's own training images can show
_UNSEEN_SPREAD = 0.15  # the part of B that lies in the variances, which is not measured
_EPSILON = 1e-5  # BatchNorm's own
_LEAST_VARIANCE = 0.003  # bounds the gain at about 18


class Pass(NamedTuple):
    """One run of N images through the network. Row N of `shift` and `spread` is the whole stream's."""

    logits: Tensor  # (N, C)
    rows: Tensor  # (N, D): what the images add to the sums
    shift: Tensor  # (N + 1, sites): s
    spread: Tensor  # (N + 1, sites): B
    size: float  # the mean shift that was corrected
    corrections: dict[Site, tuple[Tensor, Tensor]]  # the (N, C) gain and offset applied at each site

    def change(self, before: Tensor, after: Tensor) -> float:
        """About how large a shift another risk would add to the correction, or (below 0) take from it."""
        shares = []
        for risk in (before, after):
            trusted = trust(self.shift, risk * self.spread)
            opened = _gate(trusted[-1], self.shift[-1]).cummax(0).values
            shares.append(trusted[:-1].maximum(trusted[-1]) * opened)
        gap = shares[1] - shares[0]
        return float((gap * gap.abs() * self.shift[:-1]).sum()) / max(1, gap.numel())


def trust(shift: Tensor, explained: Tensor) -> Tensor:
    """t: the share of a shift that is left once the `explained` part is taken off."""
    return (1 - explained / shift.clamp_min(1e-12)).clamp_min_(0)


def _size(shifts: Tensor) -> Tensor:
    return shifts.square().mean(1, keepdim=True).mul_(2)


def _gate(stream_trust: Tensor, stream_shift: Tensor) -> Tensor:
    """Images that look alike share some content, so none is corrected unless the whole stream has shifted."""
    return (2 * (stream_trust - _FLOOR / stream_shift.clamp_min(1e-12))).clamp(0, 1)


class Realigner:
    """Runs a network with corrected activations, and keeps the sums of their moments.

    `source` has the (2, C) mean and variance at each site, and `doubt` is 1/n if n images gave those.
    """

    def __init__(self, network: Network, source: Mapping[Site, Tensor], doubt: float) -> None:
        self._network, self._doubt = network, doubt
        self._source = {
            site: (mean, (variance + _EPSILON).sqrt()) for site, (mean, variance) in source.items()
        }
        # For each site: the channels' means, their mean squares, and the mean of the squared means.
        self._widths = [2 * len(mean) + 1 for mean, _ in self._source.values()]
        self.sums = torch.zeros(SLOTS + 1, sum(self._widths), device=network.device)

    def risk(self, concentration: Tensor) -> Tensor:
        """c(o)·o, as a column: the shift that classes and chance can explain, in units of B."""
        odds = (concentration / (1 - concentration).clamp_min(1e-4))[:, None]
        return (_LEAST_CAUTION + _CAUTION_SLOPE * odds).clamp_max(_MOST_CAUTION) * odds + self._doubt

    def run(self, batch: Tensor, view: View, risk: Tensor) -> Pass:
        """Correct each image by the sums, and by the images of `batch` where `view` has them join."""
        old, new = view.reader()
        known = dict(zip(self._source, (old @ self.sums).split_with_sizes(self._widths, 1), strict=True))
        rows, sizes, shifts, spreads = [new[:-1, :0]], [new[:-1, :0]], [new[:, :0]], [new[:, :0]]
        corrections = {}
        opened = risk.new_zeros(1)

        def edit(site: Site, values: Tensor) -> Tensor:
            nonlocal opened
            source_mean, deviation = self._source[site]
            rows.append(_row(values, source_mean, deviation))
            mean, square, between = torch.addmm(known[site], new, rows[-1]).split(len(deviation), 1)
            offset = mean.square()
            # (N + 1, 2C): μ, and log V / √2, so that s is twice the mean square.
            found = torch.cat([mean, (square - offset).clamp_min_(_LEAST_VARIANCE).log_().mul_(0.5**0.5)], 1)
            shifts.append(_size(found))
            spreads.append(between - offset.mean(1, keepdim=True) + _UNSEEN_SPREAD)
            explained = risk * spreads[-1]

            stream_trust = trust(shifts[-1][-1], explained[-1])
            opened = opened.maximum(_gate(stream_trust, shifts[-1][-1]))
            common = found[-1] * stream_trust
            start = common * (_size(found[:-1] - common) < shifts[-1][:-1])
            chosen = start.lerp(found[:-1], trust(_size(found[:-1] - start), explained[:-1])).mul_(opened)
            sizes.append(_size(chosen))

            centre, scale = chosen.chunk(2, 1)
            gain = scale.mul(-(0.5**0.5)).exp_()
            centre = torch.addcmul(source_mean, centre, deviation)
            corrections[site] = gain, torch.addcmul(source_mean, gain, centre, value=-1)
            return _correct(values, *corrections[site])

        with editing(self._source, edit):
            logits = self._network(batch)
        size = float(torch.cat(sizes, 1).sum()) / max(1, len(batch) * len(self._source))
        return Pass(
            logits, torch.cat(rows, 1), torch.cat(shifts, 1), torch.cat(spreads, 1), size, corrections
        )

    def again(self, batch: Tensor, first: Pass, chosen: Tensor) -> Tensor:
        """The logits of `batch`, other views of the `chosen` images of `first`, under their corrections."""

        def edit(site: Site, values: Tensor) -> Tensor:
            gain, offset = first.corrections[site]
            return _correct(values, gain[chosen], offset[chosen])

        with editing(self._source, edit):
            return self._network(batch)


def _row(values: Tensor, source_mean: Tensor, deviation: Tensor) -> Tensor:
    """Each image's moments in units of the source's, (N, 2C + 1)."""
    mean, square = moments(values)
    centre = (mean - source_mean).div_(deviation)
    offset = centre.square()
    power = torch.addcdiv(offset, square.addcmul_(mean, mean, value=-1).add_(_EPSILON), deviation.square())
    return torch.cat([centre, power, offset.mean(1, keepdim=True)], 1)


def _correct(values: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(along_channels(offset, values), values, along_channels(gain, values))
