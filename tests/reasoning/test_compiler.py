"""Compares rule files that are too large to enumerate with published counts and closed forms."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from benchmarks.published_rules import import_awa_rules, import_road_r_rules
from examples.digit_sum import Addition
from hybrid import Program, RuleLayer, parse_rules
from hybrid.language.evidence import read_evidence
from hybrid.reasoning.compiler import Compiler
from hybrid.reasoning.distribution import CompiledDistribution, TooEntangled
from hybrid.reasoning.effects import StatementEffects
from hybrid.reasoning.normalized_evidence import NormalizedEvidence
from tests.reasoning.oracle import generate_evidence


def format_trait_names(count):
    return ", ".join(f"t{index}" for index in range(count))


def build_rules(trait_count, *rules, header=""):
    return parse_rules(
        "\n".join([f"trait {format_trait_names(trait_count)}", *(f"rule {rule}" for rule in rules), header])
    )


def count_worlds(rules):
    layer = RuleLayer(rules)
    loss = layer.semantic_loss(torch.full((len(layer.names),), 0.5, dtype=torch.float64))
    return math.exp(len(layer.names) * math.log(2) - loss.item())


def generate_clauses(trait_count, clause_count):
    rng = random.Random(0)
    scopes = (rng.sample(range(trait_count), 3) for _ in range(clause_count))
    return [" or ".join(f"{'not ' * rng.randrange(2)}t{trait}" for trait in scope) for scope in scopes]


def test_road_r_world_count_matches_published_count(data_directory):
    assert count_worlds(parse_rules(import_road_r_rules(data_directory))) == pytest.approx(
        4_985_868, abs=0.01
    )


def test_attribute_table_matches_closed_form(data_directory):
    attribute_matrix = torch.tensor(np.loadtxt(data_directory / "awa" / "predicate-matrix-binary.txt"))
    probabilities = torch.rand(16, 135, dtype=torch.float64) * 0.2 + 0.4
    posterior = (probabilities[:, :50].log() + probabilities[:, 50:].logit() @ attribute_matrix.T).softmax(1)
    assert_allclose(
        RuleLayer(parse_rules(import_awa_rules(data_directory)))(probabilities),
        torch.cat([posterior, posterior @ attribute_matrix], 1),
    )


def test_world_counts_of_cardinality_rules_and_long_chains_are_exact():
    assert count_worlds(build_rules(40, f"at_most(12, {format_trait_names(40)})")) == pytest.approx(
        sum(math.comb(40, k) for k in range(13))
    )
    assert count_worlds(build_rules(200, f"exactly(1, {format_trait_names(200)})")) == pytest.approx(200)
    assert count_worlds(build_rules(1500, *(f"t{n} -> t{n + 1}" for n in range(1499)))) == pytest.approx(1501)


@pytest.mark.parametrize("weight", ["", " @ 0.8"])
def test_random_3_cnf_matches_enumeration(weight):
    """The formula is large enough to need many blocks, and small enough to enumerate."""
    clauses = generate_clauses(15, 35)
    worlds = (np.arange(2**15)[:, None] >> np.arange(15) & 1).astype(bool)
    probabilities = np.random.default_rng(0).random(15)
    joint = np.where(worlds, probabilities, 1 - probabilities).prod(1)
    for clause in clauses:
        literals = [worlds[:, int(w.rpartition("t")[2])] ^ ("not" in w) for w in clause.split(" or ")]
        joint *= np.where(np.any(literals, 0), 1, 0.25 if weight else 0)
    layer = RuleLayer(build_rules(15, *(clause + weight for clause in clauses)))
    assert_allclose(layer(torch.tensor(probabilities)), joint @ worlds / joint.sum())
    assert_allclose(layer.most_probable(torch.tensor(probabilities)), worlds[joint.argmax()])


def test_sums_of_15_digit_numbers_are_exact():
    addition = Addition(digit_count=15)
    labels = torch.randint(10, (20, 2, 15))
    labels[0] = 9
    digits, sums = torch.nn.functional.one_hot(labels, 10).double(), addition.compute_sums(labels)
    assert sums[0] == 2 * (10**15 - 1)
    assert addition.predict_sums(digits * 0.9 + 0.01).tolist() == sums.tolist()
    # Of all pairs of numbers below n, n − |s − (n − 1)| add up to s.
    pairs = (10**15 - (sums - (10**15 - 1)).abs()).double()
    assert_allclose(
        addition.compute_log_probability(torch.full_like(digits, 0.1), sums), (pairs / 1e30).log()
    )


@pytest.mark.parametrize("weight", ["", " @ 0.9"])
def test_equivalent_formulas_give_equal_posteriors(weight):
    formulas = ["x and t0 -> t1", "not t1 -> not (t0 and x)", "at_least(1, y, not t0, t1)", "x -> t0 -> t1"]
    formulas.append("(x and t0 -> t1) and (t2 or not t2)")
    rule_files = [build_rules(3, formula + weight, header="classes all {x, y}") for formula in formulas]
    first, *others = (Program(rules).believe(generate_evidence(rules, {})) for rules in rule_files)
    for other in others:
        for field in ("leaves", "traits", "conflict"):
            assert_allclose(getattr(other, field), getattr(first, field), atol=1e-12)


def test_budget_error_lists_rules_of_largest_component():
    rules = build_rules(82, "t80 -> t81", *generate_clauses(80, 200))
    with pytest.raises(TooEntangled, match="80 traits connected by\n  line 3: ") as error:
        CompiledDistribution(rules, compiler=Compiler(rules, budget=100_000))
    assert error.value.rules == rules.rules[1:]


def test_effect_is_nan_when_rule_removal_exceeds_budget():
    clauses = [f"t80 -> {clause}" for clause in generate_clauses(80, 200)]
    rules = build_rules(82, "y -> not t81 @ 0.9", "not t80", *clauses, header="classes all {x, y}")
    statement_effects = StatementEffects(
        CompiledDistribution(rules, compiler=Compiler(rules, budget=100_000))
    )
    log_likelihoods = NormalizedEvidence(rules, read_evidence(rules, {"t81": True})).to_tensors(np.array([0]))
    effects = statement_effects(*log_likelihoods, torch.tensor([[True], [False]]))[:, 0]
    assert effects[0] == pytest.approx(math.log(0.5 / 0.1)) and effects[1].isnan()


def test_compilation_does_not_import_torch():
    code = (
        "import sys, hybrid.reasoning.distribution, hybrid.reasoning.schedule; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
