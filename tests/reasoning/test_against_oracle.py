"""Compares inference on small random rule files with enumeration of all worlds."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from hybrid.language import parse_rules, unparse
from hybrid.language.formulas import And
from hybrid.reasoning.distribution import CompiledDistribution
from hybrid.reasoning.program import Program
from tests.reasoning.oracle import (
    CONTEXT_STATES,
    RULE_FILE_STRATEGY,
    EnumerationOracle,
    generate_evidence,
    make_formula_strategy,
    make_rules_strategy,
    select_case,
    to_tensor,
)

CONTEXT_STRATEGY = st.sampled_from(CONTEXT_STATES)


@given(RULE_FILE_STRATEGY, CONTEXT_STRATEGY, make_formula_strategy(classes=False, contexts=False))
def test_posterior_and_conflict_match_enumeration(rules, contexts, formula):
    evidence, oracle = generate_evidence(rules, contexts), EnumerationOracle(rules, contexts)
    actual, world_posterior = (
        Program(rules).believe(evidence, [formula]),
        oracle.condition_on_evidence(evidence),
    )
    # With no absolute tolerance, an expected zero must be exactly zero.
    assert_allclose(actual.leaves, world_posterior @ oracle.leaf_indicators, rtol=1e-9)
    assert_allclose(actual.traits, world_posterior @ oracle.value_indicators, rtol=1e-9)
    assert_allclose(actual.formulas[formula], world_posterior @ oracle.evaluate_formula(formula), rtol=1e-9)
    assert (
        actual.impossible.tolist()
        == (world_posterior.sum(1) == 0).tolist()
        == (actual.conflict == 1).tolist()
    )

    likelihood = oracle.compute_likelihood(
        to_tensor(evidence.log_class).exp(), to_tensor(evidence.log_trait).exp()
    )
    max_score = ((likelihood * oracle.relative_weights).amax(1) / likelihood.amax(1)).nan_to_num(0)
    assert_allclose(actual.conflict, 1 - max_score, atol=1e-9)


@settings(max_examples=40)
@given(
    make_rules_strategy(),
    CONTEXT_STRATEGY,
    make_formula_strategy(contexts=False),
    make_formula_strategy(contexts=False),
)
def test_prior_probabilities_match_enumeration(rules, contexts, formula, premise):
    oracle = EnumerationOracle(rules, contexts)
    joint_probability, premise_probability = (
        float(oracle.world_probabilities @ oracle.evaluate_formula(f))
        for f in (And((formula, premise)), premise)
    )
    expected = pytest.approx(joint_probability / premise_probability) if premise_probability else None
    assert CompiledDistribution(rules, contexts).compute_probability(formula, premise) == expected

    joint = (oracle.leaf_indicators.T * oracle.world_probabilities) @ oracle.value_indicators
    by_class = (joint / (oracle.world_probabilities @ oracle.leaf_indicators)[:, None]).nan_to_num(0)
    assert_allclose(Program(rules).trait_given_class(contexts), by_class, rtol=1e-9)


@settings(max_examples=40)
@given(make_rules_strategy(), CONTEXT_STRATEGY)
def test_log_posterior_gradients_match_enumeration(rules, contexts):
    evidence, oracle = generate_evidence(rules, contexts), EnumerationOracle(rules, contexts)
    inputs = [
        to_tensor(log_values).requires_grad_() for log_values in (evidence.log_class, evidence.log_trait)
    ]
    actual = Program(rules).log_posterior(*inputs, contexts).exp()
    expected = oracle.compute_posterior(*(log_values.exp() for log_values in inputs)) @ oracle.leaf_indicators
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out[:, 0].sum(), inputs) for out in (actual, expected)))


@settings(max_examples=50)
@given(make_rules_strategy(), CONTEXT_STRATEGY)
def test_effect_equals_log_odds_change_on_statement_removal(rules, contexts):
    evidence, program = generate_evidence(rules, contexts), Program(rules)
    answers = ["horse", "equid", "cat", None] * 2
    effects, full_oracle = program.effects(evidence, answers), EnumerationOracle(rules, contexts)
    assert not effects[3::4].any()
    for index in range(len(program.statements)):
        remaining = program.statements[:index] + program.statements[index + 1 :]
        rule_count = len(rules.rules) - (index < len(rules.rules))
        ablated_oracle = EnumerationOracle(
            replace(rules, rules=remaining[:rule_count], priors=remaining[rule_count:]), contexts
        )
        for case, answer in enumerate(answers):
            if answer:
                log_odds = [
                    oracle.compute_log_odds(select_case(evidence, case), answer)
                    for oracle in (full_oracle, ablated_oracle)
                ]
                expected = 0 if math.isnan(log_odds[0] - log_odds[1]) else log_odds[0] - log_odds[1]
                assert effects[case, index] == pytest.approx(expected, abs=1e-9)


@settings(max_examples=40)
@given(RULE_FILE_STRATEGY, CONTEXT_STRATEGY)
def test_unsat_core_is_unsatisfiable_and_minimal(rules, contexts):
    evidence, program = generate_evidence(rules, contexts, seed=1), Program(rules)
    cores = program.clashes(evidence)
    assert sorted(cores) == np.flatnonzero(program.believe(evidence).impossible).tolist()
    declarations = unparse(replace(rules, rules=(), priors=()))
    oracle = EnumerationOracle(replace(rules, rules=()), contexts)
    for core in set(cores.values()):
        if not core.rules:
            assert core.facts[0].startswith("no ")
            continue
        facts = parse_rules(declarations + "".join(f"\nrule {fact}" for fact in core.facts)).rules
        world_facts = [fact for fact in facts if "night" not in str(fact) and "region" not in str(fact)]
        satisfied = torch.stack(
            [oracle.evaluate_formula(rule.formula) for rule in (*world_facts, *core.rules)]
        )
        assert not satisfied.all(0).any()
        for index in range(len(satisfied)):
            assert torch.cat([satisfied[:index], satisfied[index + 1 :]]).all(0).any()


@settings(max_examples=30)
@given(make_rules_strategy(), CONTEXT_STRATEGY)
def test_posterior_is_invariant_to_statement_order(rules, contexts):
    evidence = generate_evidence(rules, contexts)
    reversed_rules = replace(rules, rules=rules.rules[::-1], priors=rules.priors[::-1])
    first, second = (Program(variant).believe(evidence) for variant in (rules, reversed_rules))
    for field in ("leaves", "traits", "conflict"):
        assert_allclose(getattr(first, field), getattr(second, field), atol=1e-12)
