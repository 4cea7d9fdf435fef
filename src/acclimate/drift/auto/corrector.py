"""Settle how much of a batch's shift to correct.

The trust depends on the concentration κ, which is known only from the predictions, which depend on the
trust. Left alone, that loop has two traps. A collapsed model looks like one class, so nothing is corrected.
And one class that has been corrected away looks varied, so it stays corrected. The scout gives a ceiling on
κ against the first, the frozen model gives a floor against the second, and a batch that moves κ much is run
again.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.concentration import Concentration
from acclimate.drift.auto.layers import find_sites, references, trusted
from acclimate.drift.auto.memory import View
from acclimate.drift.auto.realign import Pass, Realigner
from acclimate.drift.auto.scout import Report, Scout
from acclimate.drift.auto.shrinkage import change, risk
from acclimate.drift.losses import energy
from acclimate.models.adapter import prefixed
from acclimate.models.network import Network

_ENOUGH_CALIBRATION = 200  # images, to replace the statistics that BatchNorm layers store
_SHALLOW = 0.83  # of the sites. The rest hide a class so well that they wait for the scout's word.
FEW = 24  # Fewer images can't move the sums or κ far, so they are corrected by the sums alone.
_RETRIES = 4
_SURPRISE, _SLIGHT = 0.004, 0.0001  # changes in the correction that are worth another pass
_TRACE, _RUN = 0.04, 0.1  # the κ of a run of one class: when it is corrected away, and when not
_NARROW, _WITHHELD = 0.06, 0.01  # a κ, and a correction that it holds back, which call for the scout
_SAMPLE = 16  # images from one batch


class Outcome(NamedTuple):
    """A settled batch."""

    run: Pass
    concentration: float  # the whole stream's
    checked: int  # the extra images that the checks ran


class Corrector:
    """Owns the realigner, the concentration and the scout."""

    def __init__(self, network: Network, calibration: Mapping[str, Tensor]) -> None:
        sites = find_sites(network)
        calibration = trusted(calibration, sites, _ENOUGH_CALIBRATION)
        count = int(calibration["counts"].sum()) if calibration else 0
        source, usual = references(network, calibration), calibration.get("direction")
        self.blind = 4 * len(source) <= len(sites)  # too few of the source's moments are known to go by
        self.realigner = Realigner(network, source)
        self._doubt = 1 / count if count else 0  # the calibration images' own chance shift
        self._deep = torch.arange(len(source), device=network.device) >= max(1, _SHALLOW * len(source))
        self.concentration = Concentration(network, usual)
        self._network, self._scout = network, Scout(network, source, usual)
        self._largest = torch.zeros((), device=network.device)  # of the last batch's corrections

    def reader(self) -> Callable[[Tensor, View, Tensor], Tensor]:
        """From a batch, its view and the expected κ to its logits by the sums, changing nothing."""
        report = self._scout.report()
        return lambda batch, view, expected: self.realigner.read(
            batch, view, self._risks(expected, report, None)
        )

    def learn(self, batch: Tensor, view: View, expected: Tensor, generator: torch.Generator) -> Outcome:
        """Run `batch` and add it to the sums."""
        order = torch.randperm(len(batch), generator=generator).to(batch.device)
        self._scout.fade(view)
        report, floor, checked, lowered = self._scout.report(), None, 0, False
        risks, lately, largest = self._risks(expected, report, None), float(self._largest), 0.0
        for _ in range(1 + _RETRIES):
            run = self.realigner.run(batch, view, risks, together=len(batch) >= FEW)
            found, sums = self.concentration.measured(view, run.logits)
            largest = max(largest, run.size)
            traces = float(self.concentration.within(run.logits)) if len(batch) >= FEW else None

            # A correction that hides a sudden run of one class has leapt, or left traces of the run.
            if floor is None and traces is not None:
                traced = traces > _TRACE and run.size > _SLIGHT and report.ceiling > _NARROW
                if traced or run.size > 1.25 * lately + _SURPRISE:
                    floor = self._floor(batch, view, run, order[:_SAMPLE])
                    checked += len(order[:_SAMPLE])

            used = risks
            if traces is not None:
                risks = self._risks(found, report, floor)
            # The scout is dear, so it waits until the correction has stopped growing by itself.
            if _pull(run, used, risks, traces) > 0 and not lowered:
                continue
            rows = self._for_scout(run, found, report, order) if view.counts[-1] >= _SAMPLE else order[:0]
            if len(rows):
                checked += self._scout.visit(batch, view, rows)
                report = self._hear_scout(view, report)
                risks = self._risks(found, report, floor)
            pull = _pull(run, used, risks, traces)
            if not pull or (lowered and pull > 0 and not len(rows)):
                break
            lowered |= pull < 0
        self.realigner.sums, self.concentration.sums = view.join(self.realigner.sums, run.rows), sums
        self._largest = self._largest.new_tensor(largest)
        return Outcome(run, float(found[-1]), checked)

    def _risks(self, concentration: Tensor, report: Report, floor: Tensor | None) -> Tensor:
        """What `risk` gives for the κ that each site may assume."""
        assumed = concentration[:, None].clamp_max(report.ceiling).where(~self._deep, report.by_strength)
        # The scout speaks for the whole stream, and not for a look that belongs to one class.
        assumed = assumed.maximum((concentration - concentration[-1])[:, None])
        if floor is not None:
            assumed = assumed.maximum(floor[:, None].clamp_max(report.by_variety))
        return risk(assumed + self._doubt, self._network.num_classes)

    def _for_scout(self, run: Pass, concentration: Tensor, report: Report, order: Tensor) -> Tensor:
        """The rows whose correction is held back by κ, or goes by the scout's word."""
        if not report.wanted:
            return order[:0]
        if report.ceiling > _NARROW:
            risks = risk(concentration[:, None], self._network.num_classes)
            if (
                concentration[-1] < _NARROW
                or change(run.shift, run.spread, risks, torch.zeros_like(risks)) < _WITHHELD
            ):
                return order[:0]
            order = order[concentration[order] > _NARROW]
        elif run.size < _SURPRISE:
            return order[:0]
        return order[: _SAMPLE + _SAMPLE // 2]

    def _hear_scout(self, view: View, before: Report) -> Report:
        """The scout's new report. If it lets the correction start, the sums take over the scout's moments."""
        report = self._scout.report()._replace(wanted=False)
        if report.ceiling < before.ceiling / 2 and before.ceiling > _NARROW:
            counts = (view.counts - view.members.sum(1)) / view.keep.clamp_min(1e-9)
            self.realigner.sums = self._scout.hand_over(self.realigner.sums, counts)
        return report

    def _floor(self, batch: Tensor, view: View, run: Pass, rows: Tensor) -> Tensor:
        """The κ that the batch alone causes in the frozen model, if correcting it weakened the response."""
        frozen = self._network(batch[rows])
        weakened = energy(run.logits[rows]).mean() < energy(frozen).mean()
        return weakened * self.concentration.within(frozen) * view.reader()[1].sum(1).square()

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        sums = {
            "moments": self.realigner.sums,
            "directions": self.concentration.sums,
            "largest": self._largest,
        }
        return sums | prefixed(scout=self._scout.tensors())


def _pull(run: Pass, used: Tensor, risks: Tensor, traces: float | None) -> int:
    """Whether to run again with `risks`: 1 to correct more, −1 to correct less, and 0 not to."""
    if traces is None:
        return 0
    added, more = change(run.shift, run.spread, used, risks), max(_SURPRISE, run.size / 4)
    # Even a slight correction harms the one class that it was measured on.
    less = _SLIGHT if traces > _RUN and run.size < _WITHHELD else more
    return (added > more) - (added < -less)
