"""Choose a frame's treatment, and the one to try against it.

There are three switches: the exposure, the first half of the realignment and the second. A trial runs a frame
with one of them thrown, and the gain in sureness is summed over the frames that look alike. A switch is on
while its mean gain clears a bar. A network that drift has broken is often very sure of a single class, so a
severe shift at every depth is corrected without a trial.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.auto.credit import Credit
from acclimate.drift.auto.memory import SLOTS, View

_BARS = (0.004, 0.015, 0.005)  # Realigning makes a network surer even where it makes it no better.
_NOISE = 0.02  # the deviation of one trial's gain
_SETTLED = 2.0  # standard errors
_RECHECK = 3.0  # A settled switch is tried again once its trials have faded to fewer than this.
_MILD, _SEVERE = 0.12, 0.8  # shifts
_HASTE = 8  # The stream's sums stand in for a new look's, so they span only the last few frames.
_MOST_CREDIT = 4.0  # second looks that can be saved up for a sudden change


class Treatment(NamedTuple):
    """What is done to a frame. `level` is an index into `shifts.SHARES`."""

    exposed: bool = False
    level: int = 0


class Trials:
    """Keeps the sums of 1 and the gain for each switch, and of 1 and the two shifts of unrealigned runs."""

    def __init__(self, *, realigns: bool, blind: bool) -> None:
        self._realigns, self._blind = realigns, blind
        self._gains = torch.zeros(SLOTS + 1, 2 * len(_BARS))
        self._shifts = torch.zeros(SLOTS + 1, 3)
        self._credit = Credit()

    def fade(self, view: View, effort: float) -> None:
        """Let a frame's time pass, which earns `effort` of a second look."""
        keep = torch.cat([view.keep[:-1], view.keep[-1:] ** _HASTE])[:, None]
        self._gains, self._shifts = self._gains * keep, self._shifts * keep
        self._credit.earn(effort)
        self._credit.limit(_MOST_CREDIT)

    def borrow(self) -> bool:
        """Pay for a second run of a frame that can't wait for credit, unless too much is owed already."""
        if self._credit.value < 1 - _MOST_CREDIT:
            return False
        self._credit.spend(1)
        return True

    def note_shift(self, view: View, shifts: tuple[float, float]) -> None:
        """Count in the shallow and the deep shift of a run at level 0."""
        self._shifts = torch.addmm(self._shifts, view.members, self._shifts.new_tensor([[1, *shifts]]))

    def record(self, view: View, first: Treatment, second: Treatment, gain: float) -> None:
        """Count in a trial, in which `second` was surer than `first` by `gain`."""
        switch = 0 if first.exposed != second.exposed else max(first.level, second.level)
        values = torch.zeros_like(self._gains[:1])
        values[0, 2 * switch], values[0, 2 * switch + 1] = 1, gain if second > first else -gain
        self._gains = torch.addmm(self._gains, view.members, values)

    def is_severe(self, view: View) -> Tensor:
        """Whether frames like each one are shifted too far, at every depth, for their scenes to explain."""
        return self._mean_shifts(view).amin(1) > (torch.inf if self._blind else _SEVERE)

    def shift(self, view: View) -> float:
        """The deep shift of frames like this one."""
        return float(self._mean_shifts(view)[0, 1])

    def treatments(self, view: View, power: Tensor) -> tuple[Tensor, Tensor]:
        """`exposed` and `level`, each (N,), of frames whose exposure would be mended by `power`."""
        exposed, half, full = (self._scores(view)[0] > 0).unbind(1)
        level = (half & self._is_shifted(view)).long() * (1 + full.long())
        return exposed & (power != 1), level.masked_fill(self.is_severe(view), 2)

    def choose(self, view: View, power: Tensor) -> Treatment:
        """The treatment of a single frame."""
        exposed, level = self.treatments(view, power)
        return Treatment(bool(exposed), int(level))

    def propose(self, view: View, now: Treatment, power: Tensor, *, mirror: bool) -> Treatment | None:
        """The treatment for a second look, if one is due. It is `now` where no switch is in doubt."""
        shifted = bool(self._is_shifted(view))
        if self._credit.value < 1 or not (shifted or power != 1):
            return None
        others = {0: now._replace(exposed=not now.exposed)} if power != 1 else {}
        if self.is_severe(view):
            if view.weights[0] @ self._shifts[:, 0] < 1:
                others = {1: now._replace(level=0)}
        elif shifted and self._realigns:
            others |= {
                max(level, now.level): now._replace(level=level)
                for level in (now.level - 1, now.level + 1)
                if 0 <= level <= 2
            }
        scores, counts = (each[0].tolist() for each in self._scores(view))
        doubts = [each for each in others if abs(scores[each]) < _SETTLED or counts[each] < _RECHECK]
        if not doubts and not (mirror and (shifted or now.exposed)):
            return None
        self._credit.spend(1)
        return others[min(doubts, key=lambda switch: counts[switch])] if doubts else now

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"gains": self._gains, "shifts": self._shifts, "credit": self._credit.value}

    def _is_shifted(self, view: View) -> Tensor:
        return self._mean_shifts(view)[:, 1] > (-torch.inf if self._blind else _MILD)

    def _mean_shifts(self, view: View) -> Tensor:
        """The shallow and the deep one, (N, 2)."""
        sums = view.filled(self._shifts, 1)
        return sums[:, 1:] / (sums[:, :1] + 0.2)

    def _scores(self, view: View) -> tuple[Tensor, Tensor]:
        """By how many standard errors each switch clears its bar, and its number of trials: each (N, 3)."""
        sums = [view.filled(each, _RECHECK - 1) for each in self._gains.split(2, 1)]
        count, total = torch.stack(sums, 1).unbind(2)
        return (total - total.new_tensor(_BARS) * (count + 1)) / (_NOISE * (count + 1).sqrt()), count
