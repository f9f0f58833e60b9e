"""The classes and trait values of the heads' columns, and their mapping to a rule file."""

from collections.abc import Iterable
from dataclasses import dataclass

from hybrid.io.text import normalize_name
from hybrid.language.formulas import Value
from hybrid.language.taxonomy import Taxonomy


@dataclass(frozen=True)
class LabelSchema:
    classes: list[str]
    traits: dict[str, list[Value]]
    derived_labels: dict[str, dict[str, list[Value]]]
    """For each trait head, the values that the rules of the fit allowed each class."""


def map_classes_to_leaves(classes: Iterable[str], taxonomy: Taxonomy) -> list[str | None]:
    """Returns the leaf of each class, or None. A class that has become an open group maps to its `...`."""
    leaves = {normalize_name(taxonomy.lineage[leaf][-2]): leaf for leaf in taxonomy.other_leaves}
    leaves |= {normalize_name(leaf): leaf for leaf in taxonomy.leaves}
    return [leaves.get(normalize_name(name)) for name in classes]
