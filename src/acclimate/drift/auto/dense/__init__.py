"""`auto` for a segmenter, one frame at a time.

A scene's mix of classes is never the training set's, and normalising by it costs more than mild drift does.
So a frame is treated only as far as `trials` on frames that look like it have shown to help: by mending its
exposure, and by having `shifts` move the layers half or all the way back to the source's moments. A trial is
a second look in the mirror under another treatment, and so improves that frame's answer too. Under severe
drift the recent `layout` of the classes joins in.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from acclimate.drift.auto.dense.layout import Layout
from acclimate.drift.auto.dense.looks import SecondLook, expose, exposure, smooth_grain, sureness
from acclimate.drift.auto.dense.shifts import SHARES, Run, Shifts
from acclimate.drift.auto.dense.trials import Treatment, Trials
from acclimate.drift.auto.memory import Memory, View
from acclimate.drift.auto.rows import needed, on_rows
from acclimate.drift.auto.signature import signature
from acclimate.images.on_device import upload
from acclimate.images.views import Normalization
from acclimate.models.network import Network
from acclimate.models.state import prefixed

# One camera's frames differ less than photographs do, most of all in contrast and brightness.
_KEENNESS = (2.0, 2.0, 2.0, 2.0, 3.0, 4.0)
_EXPOSED = 0.01  # the correction that a mended exposure counts as
_WORSE = 0.03  # A trial that is this much less sure than the first look stays out of the answer.


class Frames:
    """Owns the memory, the trials, the sums of the moments, the layout and the second look.

    The memory and the trials only decide, and stay on the CPU.
    """

    def __init__(
        self, network: Network, calibration: Mapping[str, Tensor], normalization: Normalization | None
    ) -> None:
        self._normalization = normalization
        self._memory, self._shifts = Memory(torch.device("cpu")), Shifts(network, calibration)
        self._trials = Trials(realigns=self._shifts.able, blind=self._shifts.blind)
        self._layout = Layout(network.num_classes, network.device)
        self._second = SecondLook(network.num_classes, network.device)

    def predict(self, frames: Tensor) -> Tensor:
        """The logits of (N, C, H, W) `frames` by the sums alone."""
        looks, power = self._look(frames)
        view = self._memory.look(looks)
        exposed, level = self._trials.treatments(view, power)
        logits = self._shifts.read(self._treated(frames, exposed, level, power), view, exposed, level)
        if not needed(severe := self._trials.is_severe(view)):
            return logits
        return self._layout.apply(logits, view).where(
            upload(severe, logits.device)[:, None, None, None], logits
        )

    def learn(self, frame: Tensor, effort: float, *, mirror: bool) -> tuple[Tensor, float]:
        """The logits of `frame`, and the size of the correction that it got."""
        looks, power = self._look(frame)
        view = self._memory.meet(looks, torch.ones(()))
        self._memory.accept(view)
        self._trials.fade(view, effort)
        self._shifts.fade(view)
        treatment = self._trials.choose(view, power)
        shown = self._shown(frame, treatment, power)
        first = self._run(shown, view, treatment)
        if self._trials.is_severe(view) and not treatment.level and self._trials.borrow():
            treatment = self._trials.choose(view, power)
            shown = self._shown(frame, treatment, power)
            first = self._run(shown, view, treatment)

        logits, other = first.logits, self._trials.propose(view, treatment, power, mirror=mirror)
        if other == treatment:
            logits = self._second.join(logits, self._shifts.again(shown.flip(-1), first).flip(-1))
        elif other is not None:
            logits = self._try(
                self._shown(frame, other, power), view, treatment, other, logits, mirror=mirror
            )
        if treatment.level and self._trials.is_severe(view):
            own, logits = logits, self._layout.apply(logits, view)
            self._layout.add(own, view)
        return logits, SHARES[treatment.level] * self._trials.shift(view) + _EXPOSED * treatment.exposed

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return prefixed(
            memory=self._memory.tensors(),
            shifts=self._shifts.tensors(),
            trials=self._trials.tensors(),
            layout=self._layout.tensors(),
            second=self._second.tensors(),
        )

    def _look(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The signatures, and the powers that would mend the exposures, both on the CPU."""
        looks, power = signature(frames, self._normalization), exposure(frames, self._normalization)
        both = torch.cat([looks, power[:, None]], 1).cpu()
        return both[:, :-1] * torch.tensor(_KEENNESS), both[:, -1]

    def _shown(self, frame: Tensor, treatment: Treatment, power: Tensor) -> Tensor:
        exposed, level = (torch.tensor([each]) for each in treatment)
        return self._treated(frame, exposed, level, power)

    def _treated(self, frames: Tensor, exposed: Tensor, level: Tensor, power: Tensor) -> Tensor:
        if self._normalization and needed(exposed):
            exposed, power = upload(exposed, frames.device), upload(power, frames.device)
            frames = expose(frames, self._normalization, power).where(exposed[:, None, None, None], frames)
        return on_rows(smooth_grain, frames, level == SHARES.index(1))

    def _run(self, shown: Tensor, view: View, treatment: Treatment) -> Run:
        run = self._shifts.run(shown, view, treatment)
        if treatment.level:
            self._shifts.add(view, treatment, run)
        else:
            self._trials.note_shift(view, self._shifts.depths(run))
        return run

    def _try(
        self, shown: Tensor, view: View, used: Treatment, other: Treatment, first: Tensor, *, mirror: bool
    ) -> Tensor:
        """Try the `other` treatment. Returns the `first` logits, joined by the trial's if they help."""
        second = self._run(shown.flip(-1) if mirror else shown, view, other).logits
        now, before = torch.stack([sureness(second), sureness(first)]).tolist()
        gain = now - before
        self._trials.record(view, used, other, gain)
        broken = not other.level and bool(self._trials.is_severe(view))
        return (
            self._second.join(first, second.flip(-1)) if mirror and not broken and gain > -_WORSE else first
        )
