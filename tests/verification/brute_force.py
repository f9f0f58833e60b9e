"""Reference implementation of every check, by enumerating states and worlds. Independent of the verifier."""

from fractions import Fraction
from functools import cache
from itertools import product
from math import prod

import z3

from hybrid.language import formulas as f
from hybrid.language.acceptance import build_acceptance_conditions
from hybrid.language.evaluation import COMPARISONS, holds_in_world
from hybrid.language.formulas import collect_contexts, uses_signals


def enumerate_assignments(variables):
    return [dict(zip(variables, values, strict=True)) for values in product(*variables.values())]


class BruteForceVerifier:
    """In each method, `active_lines` restricts the rules and guards to those on the given source lines."""

    def __init__(self, rules, thresholds):
        self.rules, self.thresholds, self.taxonomy = rules, thresholds, rules.taxonomy
        assignments = enumerate_assignments(
            {name: (None, *values) for name, values in rules.contexts.items()}
        )
        self.states = [
            {name: value for name, value in assignment.items() if value is not None}
            for assignment in assignments
        ]
        self.hard_rules = [rule for rule in rules.rules if rule.weight is None]
        self.soft_rules = [rule for rule in rules.rules if rule.weight is not None]
        self.lines = frozenset(statement.origin.line for statement in (*self.hard_rules, *rules.guards))
        self._all_worlds = enumerate_assignments({"class": self.taxonomy.leaves, **rules.traits})
        self._get_violated_lines = cache(self._compute_violated_lines)

    def evaluate_in_world(self, formula, world):
        return holds_in_world(formula, world, self.taxonomy)

    def get_states_for(self, formula):
        return [state for state in self.states if state.keys() >= set(collect_contexts(formula))]

    def enumerate_worlds(self, state, active_lines=None):
        active_lines = self.lines if active_lines is None else active_lines
        return [
            world
            for world, violated_lines in self._get_violated_lines(tuple(state.items()))
            if not violated_lines & active_lines
        ]

    def _compute_violated_lines(self, state):
        state = dict(state)
        applicable_rules = [rule for rule in self.hard_rules if state in self.get_states_for(rule.formula)]
        worlds = [world | state for world in self._all_worlds]
        return [
            (
                world,
                {
                    rule.origin.line
                    for rule in applicable_rules
                    if not self.evaluate_in_world(rule.formula, world)
                },
            )
            for world in worlds
        ]

    def is_consistent(self, active_lines=None):
        return all(self.enumerate_worlds(state, active_lines) for state in self.states)

    def is_reachable(self, leaf, active_lines=None):
        complete_states = [state for state in self.states if len(state) == len(self.rules.contexts)]
        return any(
            world["class"] == leaf
            for state in complete_states
            for world in self.enumerate_worlds(state, active_lines)
        )

    def is_answerable(self, leaf, active_lines=None):
        return any(
            self._has_signal_solution(f.Truth(True), leaf, state, active_lines) for state in self.states
        )

    def is_possible(self, formula, active_lines=None, states=None):
        states = states or self.get_states_for(formula)
        if not uses_signals(formula):
            return any(
                self.evaluate_in_world(formula, world)
                for state in states
                for world in self.enumerate_worlds(state, active_lines)
            )
        answers = [*self.taxonomy.answers, None]  # None is an abstention, which has no acceptance conditions
        return any(
            self._has_signal_solution(formula, answer, state, active_lines)
            for answer in answers
            for state in states
        )

    def find_redundant_rules(self):
        return {
            rule.origin.line
            for rule in self.hard_rules
            if all(
                self.enumerate_worlds(assignment)
                == self.enumerate_worlds(assignment, self.lines - {rule.origin.line})
                for assignment in self.states
            )
        }

    def find_vacuous_statements(self):
        vacuous_statements = [
            statement
            for statement in (*self.rules.rules, *self.rules.claims)
            if isinstance(formula := statement.formula, f.Implies)
            and not self.is_possible(
                _make_premise_formula(formula, self.taxonomy.root), states=self.get_states_for(formula)
            )
        ]
        vacuous_statements += [
            rule
            for rule in self.soft_rules
            if self._compute_trait_distributions(rule) == self._compute_trait_distributions()
        ]
        vacuous_statements += [guard for guard in self.rules.guards if not self._can_fire(guard)]
        return {statement.origin.line for statement in vacuous_statements}

    def _can_fire(self, guard):
        hard_rule_lines = frozenset(rule.origin.line for rule in self.hard_rules)
        return any(
            self._has_signal_solution(
                f.Not(guard.formula), answer, state, hard_rule_lines, state | completion
            )
            for answer in self.taxonomy.answers
            for state in self.states
            for completion in enumerate_assignments(
                {
                    name: self.rules.contexts[name]
                    for name in collect_contexts(guard.formula)
                    if name not in state
                }
            )
        )

    def find_indistinguishable_sets(self):
        classes = {}
        for leaf, distributions in self._compute_trait_distributions().items():
            if any(distributions) and leaf not in self.taxonomy.other_leaves:
                classes.setdefault(distributions, []).append(leaf)
        return {tuple(leaves) for leaves in classes.values() if len(leaves) > 1}

    def compute_effective_probability(self, rule, state):
        """Returns P(rule

        premise) in `state`, or None if the premise is unsatisfiable.
        """
        premise = rule.formula.premise if isinstance(rule.formula, f.Implies) else f.Truth(True)
        weighted = [
            (
                world,
                probability
                * prod(
                    prior.weight for prior in self.rules.priors if self.taxonomy.is_a(leaf, prior.subject)
                ),
            )
            for leaf in self.taxonomy.leaves
            for world, probability in self._compute_class_conditional(leaf, state)
            if self.evaluate_in_world(premise, world)
        ]
        satisfied_weight = sum(
            weight for world, weight in weighted if self.evaluate_in_world(rule.formula, world)
        )
        return float(satisfied_weight / sum(weight for _, weight in weighted)) if weighted else None

    def _compute_trait_distributions(self, excluded_rule=None):
        def compute_distribution(leaf, state):
            weighted_worlds = self._compute_class_conditional(leaf, state, excluded_rule)
            return tuple(
                (tuple(world[name] for name in self.rules.traits), probability)
                for world, probability in weighted_worlds
            )

        return {
            leaf: tuple(compute_distribution(leaf, state) for state in self.states)
            for leaf in self.taxonomy.leaves
        }

    def _compute_class_conditional(self, leaf, state, excluded_rule=None):
        soft_rules = [
            rule
            for rule in self.soft_rules
            if rule is not excluded_rule and state in self.get_states_for(rule.formula)
        ]
        worlds = [world for world in self.enumerate_worlds(state) if world["class"] == leaf]
        weights = [
            prod(
                rule.weight if self.evaluate_in_world(rule.formula, world) else 1 - rule.weight
                for rule in soft_rules
            )
            for world in worlds
        ]
        total = sum(weights)
        return [(world, Fraction(weight) / total) for world, weight in zip(worlds, weights, strict=True)]

    def _has_signal_solution(self, goal, answer, state, active_lines, goal_contexts=None):
        """Solves a linear program with one probability per allowed world. `goal_contexts` extends `state`."""
        active_lines = self.lines if active_lines is None else active_lines
        worlds = self.enumerate_worlds(state, active_lines)
        script = [f"(declare-const w{index} Real)(assert (>= w{index} 0))" for index in range(len(worlds))]
        script.append(f"(assert (= 1 (+ 0 0 {' '.join(f'w{index}' for index in range(len(worlds)))})))")
        free_symbols = {signal: f"s{index}" for index, signal in enumerate(self._list_free_signals())}
        script += [f"(declare-const {name} Real)(assert (<= 0 {name} 1))" for name in free_symbols.values()]
        for trait, values in self.rules.traits.items():
            script.append(
                f"(assert (= 1 (+ {' '.join(free_symbols[f.Seen(trait, value)] for value in values)})))"
            )

        def encode_node(node, contexts):
            operand_terms = " ".join(
                encode_node(part, contexts)
                for part in f.get_children(node)
                if type(node) is not f.Probability
            )
            match node:
                case f.Probability(formula):
                    world_symbols = [
                        f"w{index}"
                        for index, world in enumerate(worlds)
                        if self.evaluate_in_world(formula, world | contexts)
                    ]
                    return f"(+ 0 0 {' '.join(world_symbols)})"
                case f.Number(number):
                    return f"(/ {number.numerator} {number.denominator})"
                case f.Answer(name):
                    return str(answer is not None and self.taxonomy.is_a(answer, name)).lower()
                case f.Given() | f.Truth():
                    return str(self.evaluate_in_world(node, contexts)).lower()
                case f.Compare():
                    return f"({node.operator.replace('!=', 'distinct')} {operand_terms})"
                case f.Count(kind, bound, operands):
                    total = " ".join(f"(ite {encode_node(operand, contexts)} 1 0)" for operand in operands)
                    return f"({_COUNT_OPERATORS[COMPARISONS[kind]]} (+ {total}) {bound})"
            return free_symbols.get(node) or f"({_CONNECTIVES[type(node)]} {operand_terms})"

        script.append(f"(assert {encode_node(goal, goal_contexts or state)})")
        for condition in build_acceptance_conditions(answer, self.rules, self.thresholds) if answer else ():
            if condition.guard is None or condition.guard.origin.line in active_lines:
                unset_contexts = {
                    context: self.rules.contexts[context]
                    for context in collect_contexts(condition.formula)
                    if context not in state
                }
                script += [
                    f"(assert {encode_node(condition.formula, state | completion)})"
                    for completion in enumerate_assignments(unset_contexts)
                ]
        return _is_satisfiable("".join(script))

    def _list_free_signals(self):
        trait_signals = [f.Seen(trait, value) for trait, value in self.rules.trait_values]
        return [*trait_signals, f.Conflict(), *map(f.Novelty, (None, *self.taxonomy.groups))]


_CONNECTIVES = {f.Not: "not", f.And: "and", f.Or: "or", f.Implies: "=>", f.Iff: "="}
_COUNT_OPERATORS = {COMPARISONS[sign]: sign for sign in ("<=", ">=", "=")}


def _make_premise_formula(implication, root):
    """Returns the premise of `implication`, as a formula over signals if `implication` uses any."""
    if implication.premise == f.Answer(root) and isinstance(implication.conclusion, f.Implies):
        return f.And((implication.premise, implication.conclusion.premise))
    tautology = f.Compare(f.Conflict(), ">=", f.Number(Fraction(0)))
    return f.And((implication.premise, tautology)) if uses_signals(implication) else implication.premise


@cache
def _is_satisfiable(script):
    solver = z3.SimpleSolver()
    solver.from_string(script)
    return {"sat": True, "unsat": False}[str(solver.check())]
