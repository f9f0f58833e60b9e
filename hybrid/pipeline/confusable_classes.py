"""Plain-language descriptions of confusable classes, with suggested rule changes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hybrid.language.formulas import Value
from hybrid.language.taxonomy import Taxonomy

type AllowedTraitValues = Mapping[str, Mapping[str, Sequence[Value]]]
"""For each trait and class, the values that the rules allow."""


def describe_conditioning(
    conditioning: Mapping[str, Any], taxonomy: Taxonomy, allowed_values: AllowedTraitValues
) -> Iterator[str]:
    """Describe a result of `measure_conditioning`.

    Args:
        conditioning: The condition number and the confusable pairs.
        taxonomy: The current taxonomy. Pairs with a class that is not one of its leaves are skipped.
        allowed_values: The result of `get_allowed_trait_values`.

    Yields:
        A summary paragraph, then one paragraph per pair.
    """
    summary = f"The Hessian of the class head has a condition number of {conditioning['condition_number']:,}"
    pairs = [pair for pair in conditioning["alike"] if set(pair["classes"]) <= set(taxonomy.leaves)]
    yield (
        f"{summary}." if conditioning["alike"] else f"{summary}; no two classes were found nearly redundant."
    )
    for pair in pairs:
        first, second = pair["classes"]
        curvature_clause = f", and {pair['curvature']:.0%} of the largest curvature lies between them"
        yield (
            f"Nearly redundant: {first} and {second}. Of their held-out images, "
            f"{pair['swapped']:.0%} are taken for the other{curvature_clause * (pair['curvature'] >= 0.05)}. "
            f"{suggest_disambiguation(first, second, taxonomy, allowed_values)}"
        )


def suggest_disambiguation(
    first: str, second: str, taxonomy: Taxonomy, allowed_values: AllowedTraitValues
) -> str:
    """Suggest a fallback taxon group and a distinguishing trait for two confusable classes.

    Args:
        first: A leaf of `taxonomy`.
        second: The leaf that it is confused with.
        taxonomy: The current taxonomy.
        allowed_values: The result of `get_allowed_trait_values`.

    Returns:
        Two sentences for the user.

    >>> print(suggest_disambiguation("elk", "deer", Taxonomy("animal", {"animal": ("elk", "deer", "fox")}),
    ...     {}))
    A group `elk_or_deer { elk, deer }` would be an answer in doubt. Add a trait that tells them apart.
    """
    common_ancestor = [group for group in taxonomy.lineage[first] if taxonomy.is_a(second, group)][-1]
    members = set(taxonomy.members[common_ancestor]) - taxonomy.other_leaves
    if {first, second} < members:
        fallback = f"A group `{first}_or_{second} {{ {first}, {second} }}` would be an answer in doubt."
    elif common_ancestor != taxonomy.root:
        fallback = f"In doubt, the answer can be their group, {common_ancestor}."
    else:
        fallback = "They share no group, so in doubt there is no answer."
    distinguishing_traits = [
        trait
        for trait, values in allowed_values.items()
        if first in values and second in values and set(values[first]).isdisjoint(values[second])
    ]
    if distinguishing_traits:
        return (
            f"{fallback} The rules tell them apart by {' and '.join(distinguishing_traits[:2])}: "
            "give that where you know it."
        )
    return f"{fallback} Add a trait that tells them apart."
