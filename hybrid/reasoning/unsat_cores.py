"""Minimal unsatisfiable cores: the facts and hard rules that make evidence impossible.

Facts are minimized by deletion (Chinneck and Dravnieks, 1991, "Locating Minimal Infeasible Constraint Sets in
Linear Programs"), and z3 then minimizes the rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hybrid.language.evidence import CLASS
from hybrid.language.formulas import And, Formula, Given, Has, IsA, Not, Or, Value, collect_contexts
from hybrid.language.printing import show
from hybrid.language.statements import Rule, Rules
from hybrid.reasoning.circuit import LOG_ZERO, is_log_zero
from hybrid.reasoning.tensor_distribution import TensorDistribution

if TYPE_CHECKING:
    from hybrid.smt.world_solver import WorldSolver

_CORE_CACHE_SIZE = 4096


@dataclass(frozen=True)
class UnsatCore:
    """Facts and hard rules that are unsatisfiable together, and satisfiable without any one of them."""

    facts: tuple[str, ...]
    """In rule-language syntax: `horse`, `not hooves`, `region = europe`."""
    rules: tuple[Rule, ...]

    def __str__(self) -> str:
        facts = " and ".join(self.facts)
        rules = " and ".join(
            f"`{rule.origin.text or show(rule.formula)}` ({rule.name})" for rule in self.rules
        )
        if facts and rules:
            return f"`{facts}` is impossible under {rules}"
        if len(self.facts) > 1:
            return f"`{facts}` is impossible, since an input is of exactly one class"
        return f"the evidence leaves {facts}" if facts else f"no world keeps {rules}"


class UnsatCoreFinder:
    """Finds and caches minimal unsatisfiable cores for one rule file."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        leaf_count = len(rules.taxonomy.leaves)
        self._rows = {CLASS: slice(0, leaf_count)} | {
            trait: slice(leaf_count + rows.start, leaf_count + rows.stop)
            for trait, rows in rules.trait_slices.items()
        }
        self.find_class_fact_core = lru_cache(_CORE_CACHE_SIZE)(self._find_class_fact_core)
        self._find_core_cached = lru_cache(_CORE_CACHE_SIZE)(self._find_core)

    def find_cores(
        self, distribution: TensorDistribution, log_class: Tensor, log_trait: Tensor
    ) -> dict[int, UnsatCore]:
        """Find a minimal core for each impossible case.

        Args:
            distribution: The distribution for the cases' contexts.
            log_class: (K, B) class log-likelihoods.
            log_trait: (V, B) trait value log-likelihoods.

        Returns:
            The cores by case index.
        """

        def is_impossible(excluded: Tensor) -> Tensor:
            log_class, log_trait = (excluded.double() * LOG_ZERO).tensor_split([len(distribution.log_prior)])
            return is_log_zero(
                log_class + distribution.circuit.evaluate_upward(log_trait, maximize=True).log_roots
            ).all(0)

        excluded = is_log_zero(torch.cat([log_class, log_trait]))
        cases = is_impossible(excluded).nonzero()[:, 0]
        excluded = excluded[:, cases]
        # Delete each fact without which the case is still impossible. This leaves few distinct patterns for
        # z3.
        for rows in reversed(self._rows.values()):
            if len(candidate_cases := excluded[rows].any(0).nonzero()[:, 0]):
                reduced = excluded[:, candidate_cases]
                reduced[rows] = False
                excluded[rows, candidate_cases[is_impossible(reduced)]] = False
        state = tuple(sorted(distribution.compiled.contexts.items()))
        patterns = (pattern.tobytes() for pattern in excluded.T.numpy())
        return {
            case: self._find_core_cached(p, state) for case, p in zip(cases.tolist(), patterns, strict=True)
        }

    def _find_class_fact_core(self, class_facts: tuple[bytes, ...]) -> UnsatCore | None:
        """Return a minimal subset of `class_facts` that excludes every class, if it has at least two."""
        from hybrid.smt.minimal_core import find_minimal_subset

        def excludes_all_classes(subset: Sequence[bytes]) -> bool:
            return bool(subset) and all(map(any, zip(*subset, strict=True)))

        minimal_facts = (
            find_minimal_subset(class_facts, excludes_all_classes)
            if excludes_all_classes(class_facts)
            else []
        )
        facts = tuple(
            _format_fact(self._make_class_fact([not is_excluded for is_excluded in fact]))
            for fact in minimal_facts
        )
        return UnsatCore(facts, ()) if len(facts) > 1 else None

    def _find_core(self, excluded: bytes, state: tuple[tuple[str, Value], ...]) -> UnsatCore:
        facts: list[Formula] = []
        for name, rows in self._rows.items():
            allowed = [not is_excluded for is_excluded in excluded[rows]]
            if not any(allowed):
                return UnsatCore(("no class" if name == CLASS else f"no value for {name}",), ())
            if not all(allowed):
                facts.append(
                    self._make_class_fact(allowed) if name == CLASS else self._make_trait_fact(name, allowed)
                )

        given = {context: Given(context, (value,)) for context, value in state}
        rules = self._find_violated_rules(And((*facts, *given.values())))
        used_contexts = {context for rule in rules for context in collect_contexts(rule.formula)}
        facts += [fact for context, fact in given.items() if context in used_contexts]
        return UnsatCore(tuple(map(_format_fact, facts)), tuple(rules))

    def _find_violated_rules(self, facts: Formula) -> list[Rule]:
        from hybrid.smt.budget import UndecidedError

        try:
            return self._solver.find_minimal_core(facts)
        except UndecidedError:
            return self._solver.hard_rules

    @cached_property
    def _solver(self) -> WorldSolver:
        from hybrid.smt.budget import TimeBudget
        from hybrid.smt.world_solver import WorldSolver  # loads z3, which most runs never need

        return WorldSolver(self._rules, TimeBudget())

    def _make_trait_fact(self, trait: str, allowed: list[bool]) -> Formula:
        return Has(trait, tuple(compress(self._rules.traits[trait], allowed)))

    def _make_class_fact(self, allowed: list[bool]) -> Formula:
        taxonomy = self._rules.taxonomy

        def iter_covering_classes(expected: bool) -> Iterator[IsA]:
            end = 0
            for name in taxonomy.names:
                leaves = taxonomy.leaf_ranges[name]
                if leaves.start >= end and all(allowed[leaf] == expected for leaf in leaves):
                    end = leaves.stop
                    yield IsA(name)

        allowed_cover, excluded_cover = (
            tuple(iter_covering_classes(True)),
            tuple(iter_covering_classes(False)),
        )
        smaller_cover = min(allowed_cover, excluded_cover, key=len)
        disjunction = smaller_cover[0] if len(smaller_cover) == 1 else Or(smaller_cover)
        return disjunction if smaller_cover is allowed_cover else Not(disjunction)


def _format_fact(fact: Formula) -> str:
    if isinstance(fact, Has | Given) and fact.values == (False,):
        return f"not {show(replace(fact, values=(True,)))}"
    return f"({show(fact)})" if isinstance(fact, Or) else show(fact)
