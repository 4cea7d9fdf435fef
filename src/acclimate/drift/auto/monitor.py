"""Turn what `auto` measures into a few lasting states, and an event for each change."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from acclimate.drift.auto.watch import Verdict

Note = tuple[str, str]  # an event's kind and detail

_LIFE = 48  # images that the amount of correction is averaged over
# Each state is entered above the first figure and left below the second, so that it doesn't flicker.
_DRIFT, _STEADY = 0.002, 0.001
_FEW_CLASSES, _MANY_CLASSES = 0.3, 0.08
_FIRST_REST, _LONGEST_REST = 512, 8192  # images

_HARMS = {
    "worse": "adapting made the predictions less sure and less distinct than the frozen model's",
    "collapsed": "adapting drew the predictions to a class that the frozen model doesn't see",
}


@dataclass
class _State:
    correction: float = 0  # the mean shift that is being corrected
    concentration: float = 0
    drifting: float = 0
    few_classes: float = 0
    frozen_collapsed: float = 0
    rest: float = 0  # images still to be answered by the frozen model
    next_rest: float = _FIRST_REST


class Monitor:
    """Keeps a few named numbers, in one tensor so that they are saved and undone with the rest."""

    def __init__(self) -> None:
        self.values = torch.tensor(list(vars(_State()).values()), dtype=torch.float64)

    @property
    def state(self) -> _State:
        """A copy of the numbers."""
        return _State(*self.values.tolist())

    def _keep(self, state: _State) -> None:
        self.values = torch.tensor(list(vars(state).values()), dtype=torch.float64)

    def observe(self, count: int, correction: float, concentration: float | None) -> Iterator[Note]:
        """Take in `count` adapted images. `concentration` is None while too few have been seen to tell."""
        state = self.state
        state.correction += (correction - state.correction) * (1 - (1 - 1 / _LIFE) ** count)
        if not state.drifting and state.correction > _DRIFT:
            state.drifting = 1
            yield "drift", "the images have shifted by more than their classes explain; correcting"
        elif state.drifting and state.correction < _STEADY:
            state.drifting = state.frozen_collapsed = 0
            yield "steady", "no shift is left that the classes could not explain"
        if concentration is not None:
            state.concentration = concentration
            if not state.few_classes and concentration > _FEW_CLASSES:
                state.few_classes = 1
                yield (
                    "few-classes",
                    "the stream shows one class or a few; correcting only what they can't explain",
                )
            elif state.few_classes and concentration < _MANY_CLASSES:
                state.few_classes = 0
                yield "many-classes", "the stream shows a wide mix of classes again"
        self._keep(state)

    def judge(self, verdict: Verdict) -> Iterator[Note]:
        """Take in the comparison with the frozen model. Harm starts a rest, twice as long as the last."""
        state = self.state
        if verdict in _HARMS:
            yield "fallback", f"{_HARMS[verdict]}; back to the frozen model for {state.next_rest:.0f} images"
            state = _State(rest=state.next_rest, next_rest=min(2 * state.next_rest, _LONGEST_REST))
        elif verdict == "frozen collapsed" and not state.frozen_collapsed:
            state.frozen_collapsed = 1
            yield (
                "collapse",
                "the frozen model puts these images in a few classes; corrected, they spread out",
            )
        self._keep(state)

    def rest(self, count: int) -> Iterator[Note]:
        """Take in `count` images that the frozen model answered."""
        state = self.state
        state.rest = max(0, state.rest - count)
        if not state.rest:
            yield "resume", "adapting again, from a fresh start"
        self._keep(state)
