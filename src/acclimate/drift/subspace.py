"""GOLD's golden subspace and the scaling vector that lives in it.

For a linear head W (C, L), the gradient of the winning logit k by the features is the row w_k. The average
gradient outer product (AGOP) of a batch is therefore Wᵀ·diag(share of each k)·W, and so is its moving
average G = Wᵀ·diag(d)·W, which starts at WᵀW with d = 1. Only d is kept, and no gradient is taken.
"""

import torch
from torch import Tensor, nn


def winner_shares(winners: Tensor, counted: Tensor, classes: int) -> Tensor:
    """The d, (C,), of the AGOP of the images that the mask `counted` marks, from their winning classes."""
    votes = counted.float()
    return votes.new_zeros(classes).index_add_(0, winners, votes) / votes.sum().clamp_min(1)


def leading_basis(weight: Tensor, shares: Tensor, rank: int) -> Tensor:
    """The top `rank` eigenvectors of Wᵀ·diag(shares)·W, as columns.

    A column whose eigenvalue is zero would be arbitrary, so it is zero and the adapter leaves it out.
    """
    rows = (shares.sqrt()[:, None] * weight).cpu().double()
    _, values, vectors = torch.linalg.svd(rows, full_matrices=False)
    return (vectors * (values > 1e-6 * values[0])[:, None])[:rank].T.to(weight).contiguous()


class Subspace:
    """The residual adapter a(f) = f + V·(S ⊙ Vᵀf), on (..., L) features.

    When the basis changes, S is projected onto the new one. What the projection loses is kept as a remainder
    that fades out, so a(f) is the same just before and just after.
    """

    def __init__(self, basis: Tensor) -> None:
        self.basis = basis  # V, (L, r)
        self.scale = nn.Parameter(basis.new_zeros(basis.shape[1]))  # S, (r,)
        self._old_basis = basis.new_zeros(len(basis), 2 * basis.shape[1])
        self._old_scale = basis.new_zeros(2 * basis.shape[1])

    def __call__(self, features: Tensor) -> Tensor:
        basis = torch.cat([self.basis, self._old_basis], 1)
        return features + ((features @ basis) * torch.cat([self.scale, self._old_scale])) @ basis.T

    @torch.no_grad()
    def fade(self, steps_left: int) -> None:
        """Take one of the equal steps that bring the remainder to zero after `steps_left` more."""
        self._old_scale *= steps_left / (steps_left + 1)

    @torch.no_grad()
    def rebase(self, basis: Tensor) -> None:
        """Move to `basis`, once the last remainder has faded."""
        scale = (basis.T @ self.basis).square() @ self.scale
        self._old_basis = torch.cat([self.basis, basis], 1)
        self._old_scale = torch.cat([self.scale, -scale])
        self.basis = basis
        self.scale.copy_(scale)

    def tensors(self) -> dict[str, Tensor]:
        """The state, apart from S."""
        return {"basis": self.basis, "old_basis": self._old_basis, "old_scale": self._old_scale}
