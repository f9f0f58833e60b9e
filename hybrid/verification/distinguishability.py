"""Finds the classes that no rule distinguishes.

Two classes are indistinguishable if, in every state of the contexts, the hard rules allow them the same
traits and the soft rules of each weight favour the same ones. There are too many pairs to query, so a
partition of the classes is refined: z3 compares only adjacent members of a block, and each separating pair of
worlds is then evaluated on all classes at once.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np

from hybrid.arrays import Indices, Mask
from hybrid.language.evaluation import evaluate_formula
from hybrid.language.formulas import Atom, Count, Formula, IsA, Not, Truth, Value
from hybrid.language.rewriting import FALSE, conjoin_formulas, disjoin_formulas, negate_formula
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.replay import WorldBatch, require_replayed
from hybrid.verification.residuals import ResidualIndex
from hybrid.verification.results import Check
from hybrid.verification.self_composition import WorldPair, WorldPairSolver, make_primed_copy

_MAX_DISPLAYED_SETS, _MAX_DISPLAYED_NAMES = 8, 6
_INITIAL_PAIR_COUNT, _MAX_PAIR_COUNT = 16, 1024
"""Separating pairs per round. A few often separate all classes, so the count starts small."""


def check_distinguishable(
    world_solver: WorldSolver,
    pair_solver: WorldPairSolver,
    witnesses: Sequence[Mapping[str, Value]],
    check: Check,
) -> Check:
    """Checks that some rule distinguishes each pair of classes.

    Args:
        world_solver: The solver for the hard rules.
        pair_solver: The solver for pairs of worlds.
        witnesses: Allowed worlds, which separate most classes without a query.
        check: The check to complete.

    Returns:
        `check`, passed or with a warning that lists the indistinguishable sets.

    Raises:
        UndecidedError: On a timeout, or if a separating pair fails replay.
    """
    class_sets = _PartitionRefinement(world_solver, pair_solver).find_indistinguishable_sets(witnesses)
    if not class_sets:
        return check.mark_passed("the rules distinguish every pair of classes")
    descriptions = [_format_names(classes) for classes in class_sets[:_MAX_DISPLAYED_SETS]]
    if len(class_sets) > _MAX_DISPLAYED_SETS:
        descriptions.append(f"nor {len(class_sets) - _MAX_DISPLAYED_SETS:,} more sets of classes")
    return replace(
        check.mark_warning(f"no rule tells apart {'; '.join(descriptions)}"), alike=tuple(class_sets)
    )


def _format_names(classes: Sequence[str]) -> str:
    if len(classes) > _MAX_DISPLAYED_NAMES:
        displayed = classes[: _MAX_DISPLAYED_NAMES - 1]
        return f"{', '.join(displayed)} and {len(classes) - len(displayed):,} more"
    return f"{', '.join(classes[:-1])} and {classes[-1]}"


class _PartitionRefinement:
    def __init__(self, world_solver: WorldSolver, pair_solver: WorldPairSolver) -> None:
        self._world_solver, self._pair_solver, self._rules = world_solver, pair_solver, world_solver.rules
        self._effective_rules = [rule for rule in self._rules.rules if rule.weight != Fraction(1, 2)]
        self._residuals = ResidualIndex(self._rules, self._effective_rules)

    def find_indistinguishable_sets(self, witnesses: Sequence[Mapping[str, Value]]) -> list[tuple[str, ...]]:
        taxonomy, witnessed = self._rules.taxonomy, {world["class"] for world in witnesses}
        declared_leaves = (leaf for leaf in taxonomy.leaves if leaf not in taxonomy.other_leaves)
        equivalence_classes = {
            leaf: [leaf] for leaf in declared_leaves if leaf in witnessed or self._is_possible(leaf)
        }
        partition: list[list[str]] = [list(equivalence_classes)]
        pairs: list[WorldPair] = [(world, world) for world in witnesses[:_MAX_PAIR_COUNT]]
        separated: list[tuple[str, str]] = []
        max_pair_count = _INITIAL_PAIR_COUNT
        while leaves := [leaf for block in partition for leaf in block]:
            signatures = self._compute_signatures(pairs, leaves)
            require_replayed(all(signatures[first] != signatures[second] for first, second in separated))
            blocks = defaultdict(list)
            for block_index, block in enumerate(partition):
                for leaf in filter(equivalence_classes.__contains__, block):
                    blocks[block_index, signatures[leaf]].append(leaf)
            partition, pairs, separated = [block for block in blocks.values() if len(block) > 1], [], []
            for block in partition:
                representative = block[0]
                for first, second in pairwise(block[: max_pair_count - len(pairs) + 1]):
                    if pair := self._find_separating_pair(first, second):
                        pairs.append(pair)
                        separated.append((first, second))
                        representative = second
                    else:
                        equivalence_classes[representative] += equivalence_classes.pop(second)
            max_pair_count = min(4 * max_pair_count, _MAX_PAIR_COUNT)
        sort_leaves = partial(sorted, key=lambda leaf: taxonomy.leaf_ranges[leaf].start)
        return [tuple(sort_leaves(classes)) for classes in equivalence_classes.values() if len(classes) > 1]

    def _is_possible(self, leaf: str) -> bool:
        self._world_solver.budget.reset_deadline()
        return self._world_solver.has_world(IsA(leaf))

    def _find_separating_pair(self, first: str, second: str) -> WorldPair | None:
        """Returns two worlds on which the rules treat `first` and `second` differently, or None."""
        self._world_solver.budget.reset_deadline()
        lineage = self._rules.taxonomy.lineage
        hard_residuals: dict[str, list[Formula]] = {first: [], second: []}
        soft_residuals: dict[Fraction, Counter[Formula]] = defaultdict(Counter)
        for rule_index in self._residuals.find_rules_mentioning(set(lineage[first]) ^ set(lineage[second])):
            weight = self._effective_rules[rule_index].weight
            for leaf, sign in (first, 1), (second, -1):
                formula = self._residuals.get_residual(rule_index, leaf)
                if weight is None:
                    hard_residuals[leaf].append(formula)
                elif not isinstance(formula, Truth):
                    soft_residuals[max(weight, 1 - weight)][formula] += sign if weight > 0.5 else -sign
        soft_rules_differ = disjoin_formulas(map(_make_sum_differs_formula, soft_residuals.values()))
        for leaf, goal in (
            (
                first,
                disjoin_formulas(
                    [negate_formula(conjoin_formulas(hard_residuals[second])), soft_rules_differ]
                ),
            ),
            (second, negate_formula(conjoin_formulas(hard_residuals[first]))),
        ):
            if goal != FALSE and (pair := self._pair_solver.find_pair(conjoin_formulas([IsA(leaf), goal]))):
                return pair
        return None

    def _compute_signatures(self, pairs: Sequence[WorldPair], leaves: Sequence[str]) -> dict[str, bytes]:
        """Returns how the rules score `pairs` for each leaf. Indistinguishable leaves get equal bytes."""
        if not pairs:
            return dict.fromkeys(leaves, b"")
        taxonomy = self._rules.taxonomy
        batch = WorldBatch(self._rules, [world for pair in pairs for world in pair])
        leaf_indices = np.array(sorted(taxonomy.leaf_ranges[leaf].start for leaf in leaves))
        rows = {
            name: range(*np.searchsorted(leaf_indices, [leaf_range.start, leaf_range.stop]))
            for name, leaf_range in taxonomy.leaf_ranges.items()
        }

        def evaluate_on_rows(formula: Formula, row_indices: Indices) -> Mask:
            def evaluate_atom(node: Atom) -> Mask:
                if isinstance(node, IsA):
                    row_range = rows[node.name]
                    return ((row_range.start <= row_indices) & (row_indices < row_range.stop))[:, None]
                return batch.evaluate_atom(node)

            return np.broadcast_to(
                evaluate_formula(formula, evaluate_atom), (len(row_indices), 2 * len(pairs))
            )

        # The last row is the baseline, for leaves that a rule does not mention; other rows are offsets.
        violation_counts, scores = np.zeros((2, len(leaf_indices) + 1, 2 * len(pairs)), dtype=np.int64)
        generator = np.random.default_rng(0)
        weight_hashes: dict[Fraction, int] = defaultdict(lambda: int(generator.integers(1, 2**44)))
        for rule_index, rule in enumerate(self._effective_rules):
            mentioned_rows = {
                row for name in self._residuals.mentioned_classes[rule_index] for row in rows[name]
            }
            if not mentioned_rows and rule.weight:
                continue
            row_indices = np.array([*mentioned_rows, len(leaf_indices)])
            formula = self._residuals.formulas[rule_index]
            violations = (~evaluate_on_rows(formula, row_indices)).astype(np.int8)
            violations[:-1] -= violations[-1]
            if (weight := rule.weight) is None:
                violation_counts[row_indices] += violations
            else:
                scores[row_indices] += violations * np.int64(
                    weight_hashes[weight] if weight > 0.5 else -weight_hashes[1 - weight]
                )
        allowed = (violation_counts[:-1] + violation_counts[-1] == 0).reshape(
            len(leaf_indices), len(pairs), 2
        )
        score_differences = (scores[:-1, ::2] - scores[:-1, 1::2]) * allowed.all(axis=2)
        return {
            leaf: allowed[rows[leaf].start].tobytes() + score_differences[rows[leaf].start].tobytes()
            for leaf in leaves
        }


def _make_sum_differs_formula(coefficients: Counter[Formula]) -> Formula:
    """Returns a formula stating that the sum of coefficient × truth value differs between two worlds."""
    terms = [*(+coefficients).elements(), *map(negate_formula, (-coefficients).elements())]
    primed_complements = [negate_formula(make_primed_copy(term)) for term in terms]
    return Not(Count("exactly", len(terms), (*terms, *primed_complements))) if terms else FALSE
