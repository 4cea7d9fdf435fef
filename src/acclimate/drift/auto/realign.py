"""Run a network with each site's activations moved back towards the source's moments.

With the μ and V that `shrinkage` believes, and in the source's units, x ← (x − μ) / √V.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.layers import Site, editing, moments
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.rows import needed
from acclimate.drift.auto.shrinkage import Belief, Layout, believe
from acclimate.drift.batchnorm import EPSILON
from acclimate.models.network import Network

_WILD = 100.0  # deviations. One frame of garbage counts for no more, so that the sums recover from it.

Corrections = dict[Site, tuple[Tensor, Tensor]]  # the (N, C, 1, 1) gain and offset at each site that has any


class Pass(NamedTuple):
    """One run of N images through the network."""

    logits: Tensor  # (N, C)
    rows: Tensor  # (N, D): what the images add to the sums
    shift: Tensor  # as in `Belief`
    spread: Tensor
    size: Tensor  # (): the mean shift that was corrected
    corrections: Corrections


class _Span:
    """One site or all of them, with the source's moments there."""

    def __init__(self, source: list[Tensor], device: torch.device) -> None:
        self.layout = Layout([each.shape[1] for each in source], device)
        self._mean, variance = torch.cat(source, 1)
        self._variance = variance + EPSILON
        self._deviation = self._variance.sqrt()

    def standardize(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's mean and mean square in the source's units, and each site's mean squared mean."""
        centre = (mean - self._mean).div_(self._deviation).clamp_(-_WILD, _WILD)
        offset = centre.square()
        square = torch.addcdiv(offset, variance + EPSILON, self._variance).clamp_max_(_WILD**2)
        return centre, square, self.layout.mean(offset)

    def correction(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The gain and offset in the network's own units."""
        centre = torch.addcmul(self._mean, belief.centre, self._deviation)
        offset = torch.addcmul(self._mean, belief.gain, centre, value=-1)
        return belief.gain[..., None, None], offset[..., None, None]


class Realigner:
    """Keeps the sums of the stream's moments. `source` has the (2, C) mean and variance at each site."""

    def __init__(self, network: Network, source: Mapping[Site, Tensor]) -> None:
        self._network, self._sites = network, list(source)
        self._widths = [each.shape[1] for each in source.values()]
        self._starts = list(accumulate(self._widths, initial=0))
        self._each = [_Span([each], network.device) for each in source.values()]
        self._all = _Span(list(source.values()), network.device) if source else None
        self._columns = [self._starts[-1], self._starts[-1], len(source)]  # as `standardize` gives them
        self.sums = torch.zeros(SLOTS + 1, sum(self._columns), device=network.device)

    def run(self, batch: Tensor, view: View, risks: Tensor, *, together: bool) -> Pass:
        """Correct `batch` by the sums and, if `together`, by its own images too. `risks` is from `risk`.

        Counting the batch in takes a decision at each site, on the way. Without, one serves them all.
        """
        if self._all is None:
            none = risks[:-1, :0]
            return Pass(self._network.logits(batch), none[:-1], none, none, none.sum(), {})
        return (
            self._together(batch, view, risks) if together else self._by_sums(self._all, batch, view, risks)
        )

    def read(self, batch: Tensor, view: View, risks: Tensor) -> Tensor:
        """The logits of `batch`, corrected by the sums alone. Nothing is measured."""
        corrections = self._plan(self._all, view, risks)[1] if self._all else {}
        with editing(corrections, lambda site, values: correct(values, *corrections[site])):
            return self._network(batch)

    def again(self, batch: Tensor, first: Pass, chosen: Tensor, depth: int | None = None) -> Tensor:
        """The logits of views of `first`'s `chosen` images, under the first `depth` of their corrections."""

        sites = [site for site in self._sites[:depth] if site in first.corrections]

        def run(images: Tensor, rows: Tensor) -> Tensor:
            def edit(site: Site, values: Tensor) -> Tensor:
                gain, offset = first.corrections[site]
                return (
                    correct(values, gain[rows], offset[rows])
                    if len(gain) > 1
                    else correct(values, gain, offset)
                )

            with editing(sites, edit):
                return self._network(images)

        return self._network.in_parts(run, batch, chosen)

    def _plan(self, span: _Span, view: View, risks: Tensor) -> tuple[Belief, Corrections]:
        pooled = (view.earlier() @ self.sums).split_with_sizes(self._columns, 1)
        belief = believe(span.layout, pooled[0], pooled[1], pooled[2], risks, 0.0)
        if not needed(belief.size):
            return belief, {}
        gains, offsets = (each.split_with_sizes(self._widths, 1) for each in span.correction(belief))
        return belief, dict(zip(self._sites, zip(gains, offsets, strict=True), strict=True))

    def _by_sums(self, span: _Span, batch: Tensor, view: View, risks: Tensor) -> Pass:
        belief, corrections = self._plan(span, view, risks)
        measured = []

        def edit(site: Site, values: Tensor) -> Tensor:
            measured.append(moments(values))
            return correct(values, *corrections[site]) if corrections else values

        with editing(self._sites, edit):
            logits = self._network(batch)
        mean, variance = (torch.cat(each, 1) for each in zip(*measured, strict=True))
        rows = torch.cat(span.standardize(mean, variance), 1)
        return Pass(logits, rows, belief.shift, belief.spread, belief.size.mean(), corrections)

    def _together(self, batch: Tensor, view: View, risks: Tensor) -> Pass:
        old, new = view.reader()
        means, squares, betweens = (old @ self.sums).split_with_sizes(self._columns, 1)
        rows: list[tuple[Tensor, Tensor, Tensor]] = []
        beliefs: list[Belief] = []
        corrections: Corrections = {}

        def edit(site: Site, values: Tensor) -> Tensor:
            index = len(rows)
            span, column = self._each[index], slice(index, index + 1)
            channels = slice(*self._starts[index : index + 2])
            rows.append(span.standardize(*moments(values)))
            known = means[:, channels], squares[:, channels], betweens[:, column]
            mean, square, between = (torch.addmm(a, new, b) for a, b in zip(known, rows[-1], strict=True))
            opened = beliefs[-1].opened if beliefs else 0.0
            beliefs.append(believe(span.layout, mean, square, between, risks[:, column], opened))
            if not needed(beliefs[-1].opened):
                return values
            corrections[site] = span.correction(beliefs[-1])
            return correct(values, *corrections[site])

        with editing(self._sites, edit):
            logits = self._network(batch)
        size, shift, spread = (torch.cat(each, 1) for each in zip(*(b[2:5] for b in beliefs), strict=True))
        joined = torch.cat([part for kind in zip(*rows, strict=True) for part in kind], 1)
        return Pass(logits, joined, shift, spread, size.mean(), corrections)


def correct(values: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """`values`·`gain` + `offset`, the last two being (N, C, 1, 1)."""
    if values.ndim != 4:
        shape = *gain.shape[:2], *[1] * (values.ndim - 2)
        gain, offset = gain.reshape(shape), offset.reshape(shape)
    if values.dtype == gain.dtype:
        return torch.addcmul(offset, values, gain)
    # Only the result is rounded. A rounded gain would shift a whole channel, and so the later moments.
    return torch.addcmul(offset, values, gain, out=torch.empty_like(values))
