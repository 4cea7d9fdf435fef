"""A second look, in the mirror, at the images that the model is least sure of.

That is only right for classes that look the same in a mirror, which arrows, digits and left and right hands
do not. So a few sure images are mirrored as well, only to see whether their class survives it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.drift.auto.credit import Credit
from acclimate.images.on_device import upload

# An image's lead is its best logit less its second best.
_UNSURE, _SURE = 1.5, 2.0
_BINS = 48
_LIFE = 256  # images that the histogram of leads spans
_TEST_RATE, _SETTLED_TEST_RATE = 1 / 6, 1 / 40  # a share of the images, until and once most classes are safe
_MOST_CREDIT = 8  # tests that can be saved up
_ENOUGH_TESTS = 24  # of one class
_MANY_CLASSES = 10  # if so many pass, and few fail, an untested class is taken to pass


class Mirror:
    """Keeps, on the CPU, a histogram of the leads and how often each class passed and failed the test."""

    def __init__(self, classes: int) -> None:
        self._leads = torch.zeros(_BINS + 1)
        self._tests = torch.zeros(2, classes)
        self._credit = Credit()

    def safe(self) -> Tensor:
        """Which classes, (C,), look the same in a mirror."""
        passed, failed = self._tests
        usual = ((passed > failed).sum() >= _MANY_CLASSES) & (passed.sum() >= 6 * failed.sum())
        return torch.where(usual, passed + 0.5 >= failed, passed >= 3 + 6 * failed)

    def refine(self, logits: Tensor, mirrored: Callable[[Tensor], Tensor], share: float) -> Tensor:
        """Average the unsure rows of `logits` with `mirrored(rows)`, for up to `share` of the stream."""
        values, classes = torch.stack(logits.topk(2)).cpu()
        classes, safe = classes.long(), self.safe()
        lead, best = values[:, 0] - values[:, 1], classes[:, 0]
        rate = _SETTLED_TEST_RATE if safe.float().mean() > 0.5 else _TEST_RATE
        tested = self._choose_tests(best, lead >= _SURE, rate)
        unsure = self._least_sure(lead, share - len(tested) / max(len(logits), 32)) & safe[classes].all(1)
        chosen = upload(torch.cat([tested, unsure.nonzero()[:, 0]]), logits.device)
        if not len(chosen):
            return logits

        second, count = mirrored(chosen), len(tested)
        if count:
            self._judge(second[:count].cpu(), best[tested])
        return logits.index_put((chosen[count:],), (logits[chosen[count:]] + second[count:]) / 2)

    def _judge(self, tests: Tensor, classes: Tensor) -> None:
        """A test fails in full where the mirror is sure of another class. It never changes an answer."""
        failure = ((tests.amax(1) - tests.gather(1, classes[:, None])[:, 0]) / _SURE).clamp_max(1)
        self._tests = self._tests.index_add(1, classes, torch.stack([(failure == 0).float(), failure]))

    def _least_sure(self, lead: Tensor, share: float) -> Tensor:
        bins = (lead * (_BINS / _UNSURE)).nan_to_num(_BINS).clamp(0, _BINS).long()
        self._leads = self._leads * (1 - 1 / _LIFE) ** len(lead) + torch.bincount(bins, minlength=_BINS + 1)
        below = self._leads.cumsum(0)
        return (below[bins] <= share * below[-1]) & (bins < _BINS)

    def _choose_tests(self, best: Tensor, sure: Tensor, rate: float) -> Tensor:
        """Sure images of the classes that have been tested least."""
        due, chosen = self._credit.earn(rate * len(best)), best[:0]
        if due:
            done = self._tests.sum(0)[best]
            candidates = (sure & (done < _ENOUGH_TESTS)).nonzero()[:, 0]
            chosen = candidates[done[candidates].argsort(stable=True)][:due]
        self._credit.spend(len(chosen))
        self._credit.limit(_MOST_CREDIT)
        return chosen

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"leads": self._leads, "tests": self._tests, "credit": self._credit.value}
