"""The trait values that the rules allow for each class, and the trait heads that contradict them."""

from collections.abc import Sequence

import numpy as np

from hybrid.arrays import Floats, Mask
from hybrid.io.text import normalize_name
from hybrid.language.formulas import Value
from hybrid.perception.label_schema import LabelSchema
from hybrid.reasoning.program import Program

MIN_ALLOWED_RATIO = 0.18
"""A value is excluded below this fraction of the most probable value's probability: odds of 15 to 85."""


def get_allowed_trait_values(program: Program) -> dict[str, dict[str, list[Value]]]:
    """Return, for each trait and leaf, the values that the rules of `program` allow."""
    rules, probabilities = program.rules, program.trait_given_class()
    return {
        trait: {
            leaf: [value for value, is_allowed in zip(rules.traits[trait], row, strict=True) if is_allowed]
            for leaf, row in zip(
                rules.taxonomy.leaves, compute_allowed_mask(probabilities[:, columns]), strict=True
            )
        }
        for trait, columns in rules.trait_slices.items()
    }


def find_contradicted_heads(program: Program, label_schema: LabelSchema) -> dict[str, str]:
    """Find the trait heads whose training labels contradict the current rules.

    Args:
        program: The current rules.
        label_schema: The trait values and rule-derived labels that the heads were trained with.

    Returns:
        The reason for each contradicted head, by head name.
    """

    def normalize_values(values: Sequence[Value]) -> set[str]:
        return {normalize_name(str(value)) for value in values}

    rules = program.rules
    declared_names = {normalize_name(name): name for name in (*rules.traits, *rules.taxonomy.leaves)}
    allowed_values, reasons = get_allowed_trait_values(program), {}
    for head, values in label_schema.traits.items():
        if (trait := declared_names.get(normalize_name(head), "")) not in rules.traits:
            continue
        if normalize_values(values) != normalize_values(rules.traits[trait]):
            reasons[head] = "its values have changed"
        for name, training_values in label_schema.derived_labels[head].items():
            current_values = allowed_values[trait].get(
                declared_names.get(normalize_name(name), ""), training_values
            )
            if not normalize_values(current_values) & normalize_values(training_values):
                reasons.setdefault(head, f"its training labels for {name} contradict the rules")
    return reasons


def compute_allowed_mask(probabilities: Floats) -> Mask:
    """Return a mask of the `probabilities` that are at least `MIN_ALLOWED_RATIO` of their row maximum."""
    return np.asarray(probabilities >= MIN_ALLOWED_RATIO * probabilities.max(axis=1, keepdims=True))
