"""Logistic heads, fitted in float64. Axes: N images, D features, C outcomes, T heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

WEIGHT_DECAY = 1e-4
_MAX_STEPS = 200
_GRADIENT_TOLERANCE = 2e-6  # on the max norm; the loss is then within about 1e-6 of its minimum
# Hundreds of features together have unit norm, while the bias input alone is 1. A smaller scale for the bias
# lowers the condition number and halves the step count. The magnitudes suit the first L-BFGS step.
_WEIGHT_SCALE, _BIAS_SCALE = 2000.0, 500.0


@dataclass(frozen=True)
class LogisticObjective:
    """The L2-regularized partial-label loss of softmax heads over the same features.

        L(θ) = −Σ_n Σ_t w_nt · log Σ_{c allowed} softmax_t(θ·x_n)_c + WEIGHT_DECAY / 2 · ‖θ‖²

    A label is a set of allowed outcomes, so a taxon group such as "ungulate" is a valid label. Source: Jin
    and Ghahramani (2002), "Learning with Multiple Labels". Outcomes are the first axis of every matrix
    product, which is up to twice as fast.
    """

    features: Tensor  # (N, D) centered
    allowed: Tensor  # (N, C) Boolean; the outcomes of all heads, concatenated
    weights: Tensor  # (N, T) summing to 1 for each head; 0 where an image has no label for it
    widths: Sequence[int]  # (T,)

    @cached_property
    def scale(self) -> Tensor:
        """Root mean square norm of the features. Dividing by it makes `WEIGHT_DECAY` scale-invariant."""
        length: Tensor = self.features.norm() / len(self.features) ** 0.5
        return length.clamp(min=1e-6)

    def make_initial_parameters(self) -> Tensor:
        """Return (C, D + 1) zero parameters: each outcome's weights, then its bias."""
        return self.features.new_zeros(self.allowed.shape[1], self.features.shape[1] + 1)

    def make_preconditioner(self) -> Tensor:
        """Return (D + 1,) diagonal parameter scales that approximately equalize the curvature."""
        return self.features.new_tensor([_WEIGHT_SCALE] * self.features.shape[1] + [_BIAS_SCALE])

    def compute_logits(self, parameters: Tensor) -> Tensor:
        """Return the (C, N) logits for (C, D + 1) `parameters`."""
        return (parameters[:, :-1] / self.scale) @ self.features.T + parameters[:, -1:]

    def __call__(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and its gradient at (C, D + 1) `parameters`."""
        head_membership, allowed, weights = self._outcome_major_tensors
        logits = self.compute_logits(parameters)
        exp_logits = (logits - logits.amax(0)).exp()
        total, allowed_total = head_membership @ exp_logits, head_membership @ (exp_logits * allowed)
        allowed_total = allowed_total.where(weights > 0, total)
        logit_gradient = exp_logits * (
            head_membership.T @ (weights / total) - allowed * (head_membership.T @ (weights / allowed_total))
        )
        compute_loss = (
            weights * (total / allowed_total).log()
        ).sum() + WEIGHT_DECAY / 2 * parameters.square().sum()
        gradient = torch.cat(
            [logit_gradient @ self.features / self.scale, logit_gradient.sum(1, keepdim=True)], dim=1
        )
        return compute_loss, gradient + WEIGHT_DECAY * parameters

    @cached_property
    def _outcome_major_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """(T, C) head membership of each outcome, (C, N) `allowed` and (T, N) `weights`."""
        head_membership = torch.block_diag(*(self.features.new_ones(1, width) for width in self.widths))
        return head_membership, self.allowed.T.contiguous().double(), self.weights.T.contiguous()


def minimize_objective(objective: LogisticObjective) -> tuple[Tensor, Tensor]:
    """Minimize `objective` with L-BFGS; `docs/optimiser.md` gives the reason for this optimizer.

    Returns:
        The (D, C) weight for unscaled features, and the (C,) bias.
    """
    scaled_parameters, preconditioner = objective.make_initial_parameters(), objective.make_preconditioner()
    optimizer = torch.optim.LBFGS(
        [scaled_parameters],
        max_iter=_MAX_STEPS,
        history_size=10,
        tolerance_grad=_GRADIENT_TOLERANCE * _WEIGHT_SCALE,
        tolerance_change=1e-12,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        value, gradient = objective(scaled_parameters * preconditioner)
        scaled_parameters.grad = gradient * preconditioner
        return value

    if objective.widths:
        optimizer.step(compute_loss)
    parameters = scaled_parameters * preconditioner
    return parameters[:, :-1].T / objective.scale, parameters[:, -1]
