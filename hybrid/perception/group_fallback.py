"""P(taxon group | OOD sample): the group that an image of no fitted class most probably belongs to.

G counts `taxonomy.groups`, with the root first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybrid.language.taxonomy import Taxonomy
from hybrid.perception.ood import LOG_ZERO
from hybrid.perception.parameters import CalibrationParameters


class GroupFallback:
    """Scores the groups of one taxonomy from the prototype coefficients."""

    def __init__(self, taxonomy: Taxonomy, leaf_indices: Tensor) -> None:
        """`leaf_indices` (F,) gives each fitted class's leaf, or -1 if the taxonomy lacks it."""

        def build_ancestor_mask(names: Sequence[str]) -> Tensor:
            return torch.tensor([[taxonomy.is_a(name, group) for group in taxonomy.groups] for name in names])

        leaf_ancestors = build_ancestor_mask(taxonomy.leaves)
        self.members = (leaf_ancestors[leaf_indices] & (leaf_indices >= 0)[:, None]).double()
        """(F, G) whether each group contains each fitted class."""
        self.ancestors = build_ancestor_mask(taxonomy.groups).double()
        """(G, G) whether the column's group contains the row's, or is the same."""
        has_members = self.members.any(0)
        self.fitted_group_count = int(has_members.sum())
        self.nearest_group_indices = ((leaf_ancestors & has_members) * torch.arange(len(has_members))).argmax(
            1
        )
        """(K,) the deepest group above each leaf that contains a fitted class."""
        self._is_subgroup = (self.ancestors.sum(1) > 2).double()
        shared = self.ancestors[:, 1:] @ self.ancestors.T[1:] + torch.eye(len(self.ancestors))
        self._same_branch = (shared > 0).double()  # (G, G) whether two groups share one below the root

    def compute_log_probabilities(
        self, coefficients: Tensor, is_trained: Tensor, parameters: CalibrationParameters[Tensor]
    ) -> Tensor:
        """Returns (B, G) log P(group | OOD sample).

        A group's contrast is the sum of its members' centred coefficients, over sqrt(n (1 - n / F)) for
        n members, which gives it unit variance. Each step from the root to a group adds
        bias + weight * contrast to the group's logit.

        Args:
            coefficients: (B, F) `HeadOutputs.prototype_coefficients`.
            is_trained: (B, F) the classes that each row's heads were trained on.
            parameters: The observation model's weights.
        """
        coefficients, class_count = coefficients * is_trained, is_trained.sum(1, keepdim=True).clamp(min=1)
        size = is_trained.double() @ self.members
        contrast = coefficients @ self.members - coefficients.sum(1, keepdim=True) * size / class_count
        contrast = contrast / (size * (1 - size / class_count)).clamp(min=0.5).sqrt()
        bias, weight = parameters.group_weights
        steps = (bias + weight * contrast).masked_fill(size == 0, LOG_ZERO)
        unpenalized, penalized = (
            (each[:, 1:] @ self.ancestors.T[1:]).log_softmax(1)
            for each in (steps, steps - parameters.subgroup_penalty * self._is_subgroup)
        )
        # The penalty moves probability within a branch of the taxonomy, never between branches.
        result: Tensor = penalized + self._sum_branches(unpenalized) - self._sum_branches(penalized)
        return result

    def _sum_branches(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities.exp() @ self._same_branch + 1e-300).log()
