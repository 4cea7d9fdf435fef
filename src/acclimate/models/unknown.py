"""How a model gives its unknown score: the largest of an image's logits is minus that score.

Adding one number to all of an image's logits changes no probability, so any score can travel this way. It
then passes through every adapter, and through the mean of two views, with no second output.
"""

from torch import Tensor


def with_scores(logits: Tensor, scores: Tensor) -> Tensor:
    """(N, C) `logits`, shifted so as to carry the (N,) `scores`."""
    return logits - (logits.amax(1) + scores).detach()[:, None]


def unknown_scores(logits: Tensor) -> Tensor:
    """The (N,) scores that `logits` carry. Higher is stranger."""
    return -logits.amax(1)
