"""Partial evaluation of rules for a known class."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from hybrid.language.formulas import Formula, IsA, walk_formula
from hybrid.language.rewriting import make_conditional_on_contexts, substitute_class
from hybrid.language.statements import Rule, Rules


class ResidualIndex:
    """Indexes rules by the classes that they mention, so that a class costs only its own rules.

    Args:
        rules: The rule file.
        indexed_rules: The rules to index. Every rule index refers to this sequence.
    """

    def __init__(self, rules: Rules, indexed_rules: Sequence[Rule]) -> None:
        self._lineage = rules.taxonomy.lineage
        self.formulas = [make_conditional_on_contexts(rule.formula, rules) for rule in indexed_rules]
        self.mentioned_classes = [
            {node.name for node in walk_formula(rule.formula) if isinstance(node, IsA)}
            for rule in indexed_rules
        ]
        self._indices_by_class: dict[str, list[int]] = defaultdict(list)
        for index, names in enumerate(self.mentioned_classes):
            for name in names:
                self._indices_by_class[name].append(index)

    def get_residual(self, index: int, leaf: str | None) -> Formula:
        """Returns the rule at `index` with `leaf` substituted. None stands for any unmentioned leaf."""
        return substitute_class(self.formulas[index], () if leaf is None else self._lineage[leaf])

    def find_rules_mentioning(self, names: Iterable[str]) -> list[int]:
        """Returns the sorted indices of the rules that mention any class or taxon group in `names`."""
        return sorted({index for name in names for index in self._indices_by_class.get(name, ())})
