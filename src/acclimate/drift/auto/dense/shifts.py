"""Measure how far a frame shifts each site, and move the sites back by a set share of that.

The shift is `shrinkage`'s s. The moments that are taken away are the frame's own, pooled with those of the
last few frames that look like it. They depend on what was done before them, so each treatment has its sums.
"""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.dense.trials import Treatment
from acclimate.drift.auto.layers import Site, editing, find_sites, references, trusted
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.realign import Corrections, correct
from acclimate.drift.auto.rows import needed
from acclimate.drift.batchnorm import EPSILON, FEWEST_PIXELS, channel_shifts, frame_moments
from acclimate.images.on_device import constant, upload
from acclimate.models.network import Network

SHARES = (0.0, 0.5, 1.0)  # of the shift, at each level

_ENOUGH_CALIBRATION = 32  # frames
_HASTE = 8  # The sums fade by this power of the memory's rate: over about a dozen frames.
_FEWEST = 6  # frames to correct one by, without its own moments
_MOST_GAIN = 18.0


class Run(NamedTuple):
    """One run of a frame through the network."""

    logits: Tensor  # (1, C, h, w)
    moments: dict[Site, tuple[Tensor, Tensor]]  # the frame's mean and variance
    corrections: Corrections


class Shifts:
    """Keeps the sums of 1, the means and the mean squares for each treatment that realigns."""

    def __init__(self, network: Network, calibration: Mapping[str, Tensor]) -> None:
        self._network, sites = network, find_sites(network)
        self._source = references(network, trusted(calibration, sites, _ENOUGH_CALIBRATION))
        self.able = bool(self._source)
        self.blind = 4 * len(self._source) <= len(sites)  # too few moments are known to tell drift by
        starts = list(accumulate((each.shape[1] for each in self._source.values()), initial=0))
        self._columns = {site: slice(*starts[index : index + 2]) for index, site in enumerate(self._source)}
        self._sums = {
            Treatment(exposed, level): torch.zeros(SLOTS + 1, 1 + 2 * starts[-1], device=network.device)
            for exposed in (False, True)
            for level in range(1, len(SHARES))
        }

    def fade(self, view: View) -> None:
        """Let a frame's time pass."""
        keep = upload(view.keep[:, None] ** _HASTE, self._network.device)
        self._sums = {treatment: sums * keep for treatment, sums in self._sums.items()}

    def add(self, view: View, treatment: Treatment, run: Run) -> None:
        """Count in a run that was realigned."""
        mean, variance = self._joined(run)
        row = torch.cat([mean.new_ones(1), mean, torch.addcmul(variance, mean, mean)])
        self._sums[treatment] = torch.addmm(
            self._sums[treatment], upload(view.members, row.device), row[None]
        )

    def depths(self, run: Run) -> tuple[float, float]:
        """The mean s of the first half of the sites, and of the last quarter."""
        if not run.moments:
            return 0.0, 0.0
        sizes = channel_shifts(*self._joined(run), *torch.cat(list(self._source.values()), 1))
        found = torch.stack([sizes[self._columns[site]].mean() for site in run.moments]).tolist()
        return fmean(found[: -(-len(found) // 2)]), fmean(found[3 * len(found) // 4 :])

    def read(self, frames: Tensor, view: View, exposed: Tensor, level: Tensor) -> Tensor:
        """The logits of N `frames`, each realigned by the sums alone, as its own treatment says."""
        if not (self.able and needed(level)):
            return self._network(frames)
        view, exposed, level = (
            view.to(frames.device),
            upload(exposed, frames.device),
            upload(level, frames.device),
        )
        past = torch.stack(
            [
                view.filled(sums, _FEWEST)
                * ((exposed if each.exposed else ~exposed) & (level == each.level))[:, None]
                for each, sums in self._sums.items()
            ]
        ).sum(0)
        count = past[:, :1]
        share = constant(SHARES, past)[level][:, None] * (count > 0.01)
        means, squares = (past[:, 1:] / count.clamp_min(0.01)).chunk(2, 1)
        gain, offset = _correction(torch.cat(list(self._source.values()), 1), means, squares, share)

        def edit(site: Site, values: Tensor) -> Tensor:
            columns = self._columns[site]
            return values if _too_small(values) else correct(values, gain[:, columns], offset[:, columns])

        with editing(self._source, edit):
            return self._network(frames)

    def run(self, frame: Tensor, view: View, treatment: Treatment) -> Run:
        """Run `frame`, realigned by the sums and by its own moments."""
        sums = self._sums[treatment._replace(level=max(treatment.level, 1))]
        past = upload(view.weights[0], sums.device) @ sums
        count, share = past[0] + 1, SHARES[treatment.level]
        means, squares = (past[1:] / count).view(2, (len(past) - 1) // 2)
        moments: dict[Site, tuple[Tensor, Tensor]] = {}
        corrections: Corrections = {}

        def edit(site: Site, values: Tensor) -> Tensor:
            if _too_small(values):
                return values
            mean, variance = moments[site] = frame_moments(values)
            if not share:
                return values
            square = squares[self._columns[site]].addcdiv(variance.addcmul(mean, mean), count)
            mean = means[self._columns[site]].addcdiv(mean, count)
            corrections[site] = _correction(self._source[site], mean, square, share)
            return correct(values, *corrections[site])

        with editing(self._source, edit):
            return Run(self._network(frame), moments, corrections)

    def again(self, frame: Tensor, first: Run) -> Tensor:
        """The logits of another view of a frame, under the corrections of its `first` run."""
        with editing(first.corrections, lambda site, values: correct(values, *first.corrections[site])):
            return self._network(frame)

    def _joined(self, run: Run) -> tuple[Tensor, Tensor]:
        """The means and variances of all sites. One that was too small to measure has the source's."""
        found = [run.moments.get(site, source) for site, source in self._source.items()]
        return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {f"sums.{int(exposed)}.{level}": sums for (exposed, level), sums in self._sums.items()}


def _too_small(values: Tensor) -> bool:
    return prod(values.shape[2:]) < FEWEST_PIXELS


def _correction(source: Tensor, mean: Tensor, square: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
    """The (N, C, 1, 1) gain and offset, from the moments of one frame or of N frames."""
    variance = square.addcmul(mean, mean, value=-1).clamp_min_(0).add_(EPSILON)
    gain = ((source[1] + EPSILON) / variance).pow_(share / 2).clamp_max_(_MOST_GAIN)
    offset = source[0].addcmul(gain, source[0].lerp(mean, share), value=-1)
    shape = -1, source.shape[1], 1, 1
    return gain.view(shape), offset.view(shape)
