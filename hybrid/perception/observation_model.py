"""Maps the heads' outputs to log-likelihoods of a rule file's leaves and traits.

An image shows a fitted class, or is an OOD sample of one of the taxon groups. `docs/supervision.md` has the
equations. G counts `taxonomy.groups`.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.io.text import normalize_name
from hybrid.language.formulas import Value
from hybrid.language.statements import Rules
from hybrid.perception.group_fallback import GroupFallback
from hybrid.perception.label_schema import LabelSchema, map_classes_to_leaves
from hybrid.perception.ood import LOG_ZERO, compute_in_distribution_logits
from hybrid.perception.parameters import CalibrationParameters, HeadOutputs

_MAX_TRAIT_LOGIT = 30


class Likelihoods(NamedTuple):
    log_class: Tensor  # (B, K)
    log_trait: Tensor  # (B, V)
    log_trait_probabilities: Tensor
    """(B, V) the predicted probabilities, before the exponent `trait_power`."""
    in_distribution_logit: Tensor
    """(B, F) the log-odds of each class against an OOD sample."""
    group_probabilities: Tensor
    """(B, G) the probability of each group by the class head alone, as if every group were open."""


class ObservationModel:
    """Matches the heads' classes and traits to a rule file's by name. A class that it lacks is ignored."""

    def __init__(
        self,
        rules: Rules,
        schema: LabelSchema,
        disabled_heads: Collection[str] = (),
        external_traits: Sequence[str] = (),
    ) -> None:
        """Builds the index matrices.

        Args:
            rules: The rule file.
            schema: The classes and traits of the fitted heads.
            disabled_heads: The trait heads to ignore.
            external_traits: Traits of `rules` whose logits follow the heads' in `HeadOutputs.trait`. They
                replace the head of the same name, and have an exponent of 1.
        """
        self.rules, taxonomy = rules, rules.taxonomy
        leaves = map_classes_to_leaves(schema.classes, taxonomy)
        self.leaf_indices = torch.tensor(
            [taxonomy.leaf_ranges[leaf].start if leaf else -1 for leaf in leaves]
        )
        """(F,) the index of each class among the leaves, or -1."""
        self._is_leaf = self.leaf_indices >= 0
        self.group_fallback = GroupFallback(taxonomy, self.leaf_indices)

        columns = {_normalize_key(*pair): column for column, pair in enumerate(rules.trait_values)}
        heads = [*schema.traits.items(), *((trait, rules.traits[trait]) for trait in external_traits)]
        ignored = set(map(normalize_name, [*disabled_heads, *external_traits]))
        outputs = [(head, trait, value) for head, (trait, values) in enumerate(heads) for value in values]
        head_indices = torch.tensor([head for head, _, _ in outputs])
        self._same_head = (head_indices[:, None] == head_indices).double()  # (H, H)
        self._columns = torch.zeros(len(outputs), len(columns), dtype=torch.float64)  # (H, V)
        self._is_external = torch.zeros(len(columns), dtype=torch.bool)
        for index, (head, trait, value) in enumerate(outputs):
            is_external, column = head >= len(schema.traits), columns.get(_normalize_key(trait, value))
            if column is not None and (is_external or normalize_name(trait) not in ignored):
                self._columns[index, column], self._is_external[column] = 1, is_external

    def compute_log_likelihoods(
        self, outputs: HeadOutputs[Tensor], parameters: CalibrationParameters[Tensor]
    ) -> Likelihoods:
        """Returns the likelihoods, differentiably in `outputs` and `parameters`."""
        is_trained, fallback = outputs.logit.isfinite() & self._is_leaf, self.group_fallback
        ood_logits = compute_in_distribution_logits(outputs, parameters).masked_fill(~is_trained, LOG_ZERO)
        # P(in distribution) is factored from P(class | in distribution), so that two similar classes
        # do not make an OOD sample more probable.
        class_weight, ood_weight = parameters.softmax_weights
        scores = class_weight * outputs.logit.masked_fill(~is_trained, 0) + ood_weight * ood_logits
        log_conditional = scores.masked_fill(~is_trained, LOG_ZERO).log_softmax(1)
        log_fitted = (log_conditional + ood_logits).logsumexp(1, keepdim=True) + log_conditional
        log_ood = fallback.compute_log_probabilities(outputs.prototype_coefficients, is_trained, parameters)
        log_ood = log_ood + math.log(fallback.fitted_group_count)

        log_class = log_ood[:, fallback.nearest_group_indices].index_copy(
            1, self.leaf_indices[self._is_leaf], log_fitted[:, self._is_leaf]
        )
        fitted, ood = torch.cat([log_fitted, log_ood], 1).softmax(1).tensor_split([len(self._is_leaf)], 1)
        group_probabilities = fitted @ fallback.members + ood @ fallback.ancestors

        odds = outputs.trait.clamp(-_MAX_TRAIT_LOGIT, _MAX_TRAIT_LOGIT).exp()
        log_predicted = (odds / (odds @ self._same_head)).log() @ self._columns
        log_trait = log_predicted * torch.where(self._is_external, 1.0, parameters.trait_power)
        return Likelihoods(log_class, log_trait, log_predicted, ood_logits, group_probabilities)


def _normalize_key(trait: str, value: Value) -> tuple[str, str]:
    return normalize_name(trait), normalize_name(str(value))
