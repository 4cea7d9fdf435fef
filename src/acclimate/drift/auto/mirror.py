"""A second look, in the mirror, at the images that the model is least sure of.

That is only right for classes that look the same in a mirror, which arrows, digits and left and right hands
do not. So a few sure images are mirrored as well, only to see whether their class survives it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# An image's lead is its best logit less its second best.
_UNSURE, _SURE = 1.5, 2.0
_BINS = 48
_LIFE = 256  # images that the histogram of leads spans
_TEST_RATE, _SETTLED_TEST_RATE = 1 / 6, 1 / 40  # a share of the images, until and once most classes are safe
_ENOUGH_TESTS = 24  # of one class
_MANY_CLASSES = 10  # if so many pass, and few fail, an untested class is taken to pass


class Mirror:
    """Keeps a histogram of the leads, and for each class how often it passed and failed the test."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._leads = torch.zeros(_BINS + 1, device=device)
        self._tests = torch.zeros(2, classes, device=device)
        self._credit = torch.zeros(())

    def safe(self) -> Tensor:
        """Which classes, (C,), look the same in a mirror."""
        passed, failed = self._tests
        usual = ((passed > failed).sum() >= _MANY_CLASSES) & (passed.sum() >= 6 * failed.sum())
        return torch.where(usual, passed + 0.5 >= failed, passed >= 3 + 6 * failed)

    def refine(self, logits: Tensor, mirrored: Callable[[Tensor], Tensor], share: float) -> Tensor:
        """Average the unsure rows of `logits` with `mirrored(rows)`, for up to `share` of the stream."""
        top, safe = logits.topk(2), self.safe()
        lead, best = top.values[:, 0] - top.values[:, 1], top.indices[:, 0]
        rate = _SETTLED_TEST_RATE if safe.float().mean() > 0.5 else _TEST_RATE
        tested = self._choose_tests(best, lead >= _SURE, rate)
        unsure = self._least_sure(lead, share - len(tested) / max(len(logits), 32)) & safe[top.indices].all(1)
        chosen = torch.cat([tested, unsure.nonzero()[:, 0]])
        if not len(chosen):
            return logits

        tests, second = mirrored(chosen).split([len(tested), len(chosen) - len(tested)])
        # A test fails in full where the mirror is sure of another class. It never changes an answer.
        deficit = tests.amax(1) - tests.gather(1, best[tested, None])[:, 0]
        failure = (deficit / _SURE).clamp_max(1)
        self._tests = self._tests.index_add(1, best[tested], torch.stack([(failure == 0).float(), failure]))
        return logits.index_put((unsure,), (logits[unsure] + second) / 2)

    def _least_sure(self, lead: Tensor, share: float) -> Tensor:
        bins = (lead * (_BINS / _UNSURE)).nan_to_num(_BINS).clamp(0, _BINS).long()
        self._leads = self._leads * (1 - 1 / _LIFE) ** len(lead) + torch.bincount(bins, minlength=_BINS + 1)
        below = self._leads.cumsum(0)
        return (below[bins] <= share * below[-1]) & (bins < _BINS)

    def _choose_tests(self, best: Tensor, sure: Tensor, rate: float) -> Tensor:
        """Sure images of the classes that have been tested least."""
        credit, chosen = float(self._credit) + rate * len(best), best[:0]
        if credit >= 1:
            done = self._tests.sum(0)[best]
            candidates = (sure & (done < _ENOUGH_TESTS)).nonzero()[:, 0]
            chosen = candidates[done[candidates].argsort(stable=True)][: int(credit)]
        self._credit = torch.tensor(min(credit - len(chosen), 8))
        return chosen

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"leads": self._leads, "tests": self._tests, "credit": self._credit}
