"""Measure how far a frame shifts each site, and move the sites back by a set share of that.

The shift is `shrinkage`'s s. The moments that are taken away are the frame's own, pooled with those of the
last few frames that look like it. They depend on what was done before them, so each treatment has its sums.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.dense.trials import Treatment
from acclimate.drift.auto.layers import Site, editing, find_sites, references, trusted
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.realign import correct
from acclimate.drift.batchnorm import EPSILON, FEWEST_PIXELS, frame_moments, shift_size
from acclimate.models.network import Network

SHARES = (0.0, 0.5, 1.0)  # of the shift, at each level

_ENOUGH_CALIBRATION = 32  # frames
_HASTE = 8  # The sums fade by this power of the memory's rate: over about a dozen frames.
_FEWEST = 6  # frames to correct one by, without its own moments
_MOST_GAIN = 18.0


class Run(NamedTuple):
    """One run of a frame through the network."""

    logits: Tensor  # (1, C, h, w)
    row: Tensor  # (1, D): 1, then each site's means and mean squares
    shifts: tuple[float, float]  # the mean s of the first half of the sites, and of the last quarter
    corrected: float  # the mean s that was corrected


class Shifts:
    """Keeps the sums of the moments for each treatment that realigns."""

    def __init__(self, network: Network, calibration: Mapping[str, Tensor]) -> None:
        self._network, sites = network, find_sites(network)
        self._source = references(network, trusted(calibration, sites, _ENOUGH_CALIBRATION))
        self.able = bool(self._source)
        self.blind = 4 * len(self._source) <= len(sites)  # too few moments are known to tell drift by
        starts = list(accumulate((each.numel() for each in self._source.values()), initial=1))
        self._columns = {site: slice(*starts[index : index + 2]) for index, site in enumerate(self._source)}
        self._sums = {
            Treatment(exposed, level): torch.zeros(SLOTS + 1, starts[-1], device=network.device)
            for exposed in (False, True)
            for level in range(1, len(SHARES))
        }

    def fade(self, view: View) -> None:
        """Let a frame's time pass."""
        keep = view.keep[:, None] ** _HASTE
        self._sums = {treatment: sums * keep for treatment, sums in self._sums.items()}

    def add(self, view: View, treatment: Treatment, run: Run) -> None:
        """Count a run in."""
        if treatment.level:
            self._sums[treatment] = torch.addmm(self._sums[treatment], view.members, run.row)

    def run(self, frame: Tensor, view: View, treatment: Treatment, *, own: bool) -> Run:
        """Run `frame`, realigned by the sums and, with `own`, by its own moments too."""
        sums = self._sums[treatment._replace(level=max(treatment.level, 1))]
        past = view.weights[0] @ sums if own else view.filled(sums, _FEWEST)
        count = float(past[0]) + own
        share = SHARES[treatment.level] if count > 0.01 else 0.0
        row, shifts = F.pad(torch.zeros_like(past[1:]), (1, 0), value=1), []

        def edit(site: Site, values: Tensor) -> Tensor:
            if values[:, 0].numel() < FEWEST_PIXELS:
                return values
            source, columns = self._source[site], self._columns[site]
            mean, variance = frame_moments(values)
            shifts.append(shift_size(mean, variance, *source))
            if not share:
                return values
            row[columns] = torch.cat([mean, torch.addcmul(variance, mean, mean)])
            mean, square = ((past[columns] + own * row[columns]) / count).view(2, -1)
            gain = ((source[1] + EPSILON) / ((square - mean**2).clamp_min(0) + EPSILON)).pow(share / 2)
            gain = gain.clamp_max(_MOST_GAIN)
            offset = source[0] - gain * source[0].lerp(mean, share)
            return correct(values, gain.view(1, -1, 1, 1), offset.view(1, -1, 1, 1))

        with editing(self._source, edit):
            logits = self._network(frame)
        found = torch.stack(shifts) if shifts else row.new_zeros(1)
        shallow, deep = found[: -(-len(found) // 2)].mean(), found[3 * len(found) // 4 :].mean()
        return Run(logits, row[None], (float(shallow), float(deep)), share * float(found.mean()))

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {f"sums.{int(exposed)}.{level}": sums for (exposed, level), sums in self._sums.items()}
