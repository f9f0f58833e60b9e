"""Reference implementation of the rule semantics by enumeration of all worlds, and input strategies."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import torch
from hypothesis import strategies as st

from hybrid.language.evaluation import holds_in_world
from hybrid.language.evidence import Evidence
from hybrid.language.formulas import (
    And,
    Count,
    Given,
    Has,
    Iff,
    Implies,
    IsA,
    Not,
    Or,
    Truth,
    collect_contexts,
)
from hybrid.language.statements import BOOLEAN, Prior, Rule, Rules
from hybrid.language.taxonomy import Taxonomy


class EnumerationOracle:
    def __init__(self, rules, contexts=None):
        contexts = contexts or {}
        self.rules, leaves = rules, rules.taxonomy.leaves
        self.worlds = [
            dict(zip(["class", *rules.traits], values, strict=True)) | contexts
            for values in product(leaves, *rules.traits.values())
        ]
        # (W, K) one-hot class of each world.
        self.leaf_indicators = to_tensor(
            [[world["class"] == leaf for leaf in leaves] for world in self.worlds]
        )
        # (W, V) one-hot trait values of each world.
        self.value_indicators = to_tensor(
            [[world[t] == v for t, v in rules.trait_values] for world in self.worlds]
        )

        weight = torch.ones(len(self.worlds), dtype=torch.float64)
        for rule in rules.rules:
            if set(collect_contexts(rule.formula)) <= set(contexts):
                satisfied, p = (
                    self.evaluate_formula(rule.formula),
                    1 if rule.weight is None else rule.weight,
                )
                weight *= satisfied * float(p) + (1 - satisfied) * float(1 - p)
        prior = torch.ones_like(weight)
        for statement in rules.priors:
            if set(collect_contexts(statement.when)) <= set(contexts):
                prior *= float(statement.weight) ** self.evaluate_formula(
                    And((IsA(statement.subject), statement.when))
                )
        self.world_probabilities = (
            prior * weight / (self.leaf_indicators @ (weight @ self.leaf_indicators))
        ).nan_to_num(0)
        self.relative_weights = (
            weight / (self.leaf_indicators @ (weight[:, None] * self.leaf_indicators).amax(0))
        ).nan_to_num(0)

    def evaluate_formula(self, formula):
        return to_tensor([holds_in_world(formula, world, self.rules.taxonomy) for world in self.worlds])

    def compute_likelihood(self, class_likelihoods, value_likelihoods):
        """Return (B, W) world likelihoods from (B, K) class and (B, V) trait value likelihoods."""
        return (
            class_likelihoods
            @ self.leaf_indicators.T
            * torch.where(self.value_indicators > 0, value_likelihoods[:, None], 1).prod(-1)
        )

    def compute_posterior(self, class_likelihoods, value_likelihoods):
        joint = self.world_probabilities * self.compute_likelihood(class_likelihoods, value_likelihoods)
        total = joint.sum(1, keepdim=True)
        return joint / total.where(total > 0, 1)

    def condition_on_evidence(self, evidence):
        return self.compute_posterior(
            to_tensor(evidence.log_class).exp(), to_tensor(evidence.log_trait).exp()
        )

    def compute_log_odds(self, evidence, answer):
        posterior, answer_mask = self.condition_on_evidence(evidence)[0], self.evaluate_formula(IsA(answer))
        return float((posterior @ answer_mask).log() - (posterior @ (1 - answer_mask)).log())


def to_tensor(values):
    return torch.tensor(np.array(values, dtype=float))


TAXONOMY = Taxonomy("animal", {"animal": ("equid", "cat", "dog"), "equid": ("horse", "zebra")})
TRAITS = {"a": BOOLEAN, "size": ("s", "m", "l"), "b": BOOLEAN, "c": BOOLEAN, "d": BOOLEAN, "e": BOOLEAN}
CONTEXTS = {"night": BOOLEAN, "region": ("north", "south")}
CONTEXT_STATES = [{}, {"night": True}, {"night": False, "region": "south"}]
CONDITIONS = [Given("night"), Not(Given("night")), Given("region", ("south",))]


def make_formula_strategy(classes=True, contexts=True):
    atoms = [*map(Has, "abcde" * 2), Has("size", ("s",)), Has("size", ("m", "l")), Has("size", ("s", "l"))]
    atoms += [*map(IsA, TAXONOMY.names)] * classes + CONDITIONS * contexts + [Truth(True), Truth(False)]

    def make_compound_strategy(operand):
        operands = st.lists(operand, min_size=2, max_size=4).map(tuple)
        return st.one_of(
            st.builds(Implies, operand, operand),
            st.builds(Or, operands),
            st.builds(Not, operand),
            st.builds(And, operands),
            st.builds(Iff, operand, operand),
            st.builds(
                Count, st.sampled_from(["at_most", "at_least", "exactly"]), st.integers(0, 3), operands
            ),
        )

    return make_compound_strategy(st.recursive(st.sampled_from(atoms), make_compound_strategy, max_leaves=3))


def make_rules_strategy(classes=True):
    weights = st.sampled_from([None, None, Fraction(9, 10), Fraction(3, 10), Fraction(999, 1000)])
    prior = st.builds(
        Prior,
        st.sampled_from(TAXONOMY.names),
        st.sampled_from([Fraction(20), Fraction(1, 7)]),
        st.sampled_from([Truth(True), *CONDITIONS]),
    )
    return st.builds(
        Rules,
        st.just(TAXONOMY if classes else Taxonomy()),
        st.just(TRAITS),
        st.just(CONTEXTS),
        st.lists(st.builds(Rule, make_formula_strategy(classes), weights), min_size=1, max_size=6).map(tuple),
        st.lists(prior, max_size=3 * classes).map(tuple),
    )


RULE_FILE_STRATEGY = st.one_of(
    make_rules_strategy(), make_rules_strategy(), make_rules_strategy(classes=False)
)


def generate_evidence(rules, contexts, case_count=8, seed=0):
    """Return random evidence in which the fraction of zero likelihoods increases with the case index."""
    rng = np.random.default_rng(seed)
    log_likelihoods = rng.normal(size=(case_count, len(rules.taxonomy.leaves) + len(rules.trait_values))) * 2
    log_likelihoods[rng.random(log_likelihoods.shape) < np.linspace(0, 0.35, case_count)[:, None]] = -math.inf
    return Evidence(*np.split(log_likelihoods, [len(rules.taxonomy.leaves)], axis=1), [contexts] * case_count)


def select_case(evidence, case_index):
    rows = slice(case_index, case_index + 1)
    return Evidence(evidence.log_class[rows], evidence.log_trait[rows], evidence.contexts[rows])
