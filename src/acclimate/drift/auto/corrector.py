"""Settle how much of a batch's shift to correct.

The trust depends on the concentration κ, which is known only from the predictions, which depend on the
trust. Left alone, that loop has two traps. A collapsed model looks like one class, so nothing is corrected.
And one class that has been corrected away looks varied, so it stays corrected. The scout gives a ceiling on
κ against the first, the frozen model gives a floor against the second, and a batch that moves κ much is run
again.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.concentration import Concentration
from acclimate.drift.auto.layers import find_sites, references, trusted
from acclimate.drift.auto.memory import View
from acclimate.drift.auto.realign import Pass, Realigner
from acclimate.drift.auto.scout import Report, Scout
from acclimate.drift.auto.shrinkage import change, risk
from acclimate.images.on_device import upload
from acclimate.models.losses import energy
from acclimate.models.network import Network
from acclimate.models.state import prefixed

_ENOUGH_CALIBRATION = 200  # images, to replace the statistics that BatchNorm layers store
_SHALLOW = 0.83  # of the sites. The rest hide a class so well that they wait for the scout's word.
FEW = 24  # Fewer images can't move the sums or κ far, so they are corrected by the sums alone.
_RETRIES = 4
_SURPRISE, _SLIGHT = 0.004, 0.0001  # changes in the correction that are worth another pass
_TRACE, _RUN = 0.04, 0.1  # the κ of a run of one class: when it is corrected away, and when not
_NARROW, _WITHHELD = 0.06, 0.01  # a κ, and a correction that it holds back, which call for the scout
_SAMPLE = 16  # images from one batch


class Reading(NamedTuple):
    """One run of a batch, and the numbers that decide what comes next. They are read in one go."""

    run: Pass
    size: float  # of the correction
    traces: float | None  # the κ within the batch, unless it is too small to tell
    concentration: float  # the whole stream's
    recent: float  # the images in the stream's sums


@dataclass
class _Case:
    """A batch that is being settled, and what the checks have found so far."""

    batch: Tensor
    view: View
    order: Tensor  # its rows, shuffled
    report: Report
    floor: Tensor | None = None
    checked: int = 0  # the extra images that the checks ran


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
        self._largest = torch.zeros(())  # of the last batch's corrections

    def reader(self) -> Callable[[Tensor, View, Tensor], Tensor]:
        """From a batch, its view and the expected κ to its logits by the sums, changing nothing."""
        report = self._scout.report()
        return lambda batch, view, expected: self.realigner.read(
            batch, view, self._risks(expected, report, None)
        )

    def learn(
        self, batch: Tensor, view: View, expected: Tensor, generator: torch.Generator
    ) -> tuple[Reading, int]:
        """Run `batch` and add it to the sums. Returns its last run, and the extra images that checks ran."""
        order = upload(torch.randperm(len(batch), generator=generator), batch.device)
        self._scout.fade(view)
        case = _Case(batch, view, order, self._scout.report())
        risks, largest, lowered = self._risks(expected, case.report, None), 0.0, False
        for _ in range(1 + _RETRIES):
            reading, found, sums = self._run(case, risks)
            largest = max(largest, reading.size)
            risks, pull = self._review(case, reading, found, risks, lowered=lowered)
            if not pull:
                break
            lowered |= pull < 0
        self.realigner.sums, self.concentration.sums = view.join(self.realigner.sums, reading.run.rows), sums
        self._largest = torch.tensor(largest)
        return reading, case.checked

    def _run(self, case: _Case, risks: Tensor) -> tuple[Reading, Tensor, Tensor]:
        """Also returns each image's κ, and the sums that go with it."""
        many = len(case.batch) >= FEW
        run = self.realigner.run(case.batch, case.view, risks, together=many)
        found, sums = self.concentration.measured(case.view, run.logits)
        within = [self.concentration.within(run.logits)] if many else []
        size, stream, recent, *traces = torch.stack(
            [run.size, found[-1], case.view.counts[-1], *within]
        ).tolist()
        return Reading(run, size, traces[0] if many else None, stream, recent), found, sums

    def _review(
        self, case: _Case, reading: Reading, found: Tensor, used: Tensor, *, lowered: bool
    ) -> tuple[Tensor, int]:
        """The risks for another run, and as from `_pull`. Once `lowered`, only the scout can raise it."""
        risks, pull = used, 0
        if reading.traces is not None:
            if case.floor is None and self._may_hide_a_run(reading, case.report):
                self._find_floor(case, reading.run)
            risks = self._risks(found, case.report, case.floor)
            pull = _pull(reading, used, risks)
        # The scout is dear, so it waits until the correction has stopped growing by itself.
        if pull > 0 and not lowered:
            return risks, pull
        if not len(rows := self._for_scout(case, reading, found)):
            return risks, min(pull, 0)
        self._send_scout(case, rows)
        risks = self._risks(found, case.report, case.floor)
        return risks, _pull(reading, used, risks)

    def _may_hide_a_run(self, reading: Reading, report: Report) -> bool:
        """A correction that hides a sudden run of one class has leapt, or left traces of the run."""
        traced = (reading.traces or 0) > _TRACE and reading.size > _SLIGHT and report.ceiling > _NARROW
        return traced or reading.size > 1.25 * float(self._largest) + _SURPRISE

    def _risks(self, concentration: Tensor, report: Report, floor: Tensor | None) -> Tensor:
        """What `risk` gives for the κ that each site may assume."""
        assumed = concentration[:, None].clamp_max(report.ceiling).where(~self._deep, report.by_strength)
        # The scout speaks for the whole stream, and not for a look that belongs to one class.
        assumed = assumed.maximum((concentration - concentration[-1])[:, None])
        if floor is not None:
            assumed = assumed.maximum(floor[:, None].clamp_max(report.by_variety))
        return risk(assumed + self._doubt, self._network.num_classes)

    def _for_scout(self, case: _Case, reading: Reading, concentration: Tensor) -> Tensor:
        """The rows whose correction is held back by κ, or goes by the scout's word."""
        order, run = case.order, reading.run
        if reading.recent < _SAMPLE or not case.report.wanted:
            return order[:0]
        if case.report.ceiling > _NARROW:
            if reading.concentration < _NARROW:
                return order[:0]
            risks = risk(concentration[:, None], self._network.num_classes)
            if change(run.shift, run.spread, risks, torch.zeros_like(risks)) < _WITHHELD:
                return order[:0]
            order = order[concentration[order] > _NARROW]
        elif reading.size < _SURPRISE:
            return order[:0]
        return order[: _SAMPLE + _SAMPLE // 2]

    def _send_scout(self, case: _Case, rows: Tensor) -> None:
        """Get a new report. If it lets the correction start, the sums take over the scout's moments."""
        view, before = case.view, case.report
        case.checked += self._scout.visit(case.batch, view, rows)
        case.report = self._scout.report()._replace(wanted=False)
        if case.report.ceiling < before.ceiling / 2 and before.ceiling > _NARROW:
            counts = (view.counts - view.members.sum(1)) / view.keep.clamp_min(1e-9)
            self.realigner.sums = self._scout.hand_over(self.realigner.sums, counts)

    def _find_floor(self, case: _Case, run: Pass) -> None:
        """The κ that the batch alone causes in the frozen model, if correcting it weakened the response."""
        rows = case.order[:_SAMPLE]
        frozen = self._network.logits(case.batch[rows])
        weakened = energy(run.logits[rows]).mean() < energy(frozen).mean()
        case.floor = weakened * self.concentration.within(frozen) * case.view.reader()[1].sum(1).square()
        case.checked += len(rows)

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        sums = {
            "moments": self.realigner.sums,
            "directions": self.concentration.sums,
            "largest": self._largest,
        }
        return sums | prefixed(scout=self._scout.tensors())


def _pull(reading: Reading, used: Tensor, risks: Tensor) -> int:
    """Whether to run again with `risks`: 1 to correct more, −1 to correct less, and 0 not to."""
    run, size, traces = reading[:3]
    if traces is None:
        return 0
    added, more = change(run.shift, run.spread, used, risks), max(_SURPRISE, size / 4)
    # Even a slight correction harms the one class that it was measured on.
    less = _SLIGHT if traces > _RUN and size < _WITHHELD else more
    return (added > more) - (added < -less)
