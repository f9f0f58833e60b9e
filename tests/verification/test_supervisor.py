"""For any network output, no verdict violates a guard or a proved claim."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from hybrid.io.paths import get_bundled_path
from hybrid.language import formulas as f
from hybrid.language import parse_rules, read_rules
from hybrid.language.acceptance import Thresholds, build_acceptance_conditions
from hybrid.language.evaluation import COMPARISONS, evaluate_formula
from hybrid.language.evidence import Evidence
from hybrid.language.rewriting import substitute_values
from hybrid.language.statements import Claim
from hybrid.pipeline.verify import verify
from hybrid.reasoning.posterior import snap_to_decimals
from hybrid.supervision.engine import DecisionEngine, NetworkSignals
from hybrid.supervision.signals import SignalEvaluator, collect_probability_queries
from hybrid.supervision.supervisor import Rejection
from tests.verification.brute_force import enumerate_assignments
from tests.verification.random_files import generate_rule_file

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # from rounding 1e308

CASE_COUNT = 300
EXTREME_VALUES = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, 745.0, -745.0]
BOUNDARY_VALUES = [0.0, 0.1, 0.2, 0.5, 0.8, 0.9, 1.0]


def generate_network_outputs(random, rules):
    """Returns evidence and network signals that include extreme, boundary and non-finite values."""

    def inject_extreme_values(numbers):
        is_extreme = random.random(numbers.shape) < (random.random((CASE_COUNT, 1)) < 0.3) / (
            numbers.shape[1] or 1
        )
        return np.where(is_extreme, random.choice(EXTREME_VALUES, numbers.shape), numbers)

    def generate_log_likelihoods(width):
        samples = random.normal(size=(CASE_COUNT, width)) * random.choice(
            [0, 1, 5, 30, 1000], (CASE_COUNT, 1)
        )
        boundary_samples = np.log(random.choice(BOUNDARY_VALUES, (CASE_COUNT, width)))
        return inject_extreme_values(
            np.where(random.random((CASE_COUNT, 1)) < 0.3, boundary_samples, samples)
        )

    def generate_probabilities(width):
        return inject_extreme_values(
            np.where(
                random.random((CASE_COUNT, 1)) < 0.3,
                random.choice(BOUNDARY_VALUES),
                random.random((CASE_COUNT, width)),
            )
        )

    taxonomy = rules.taxonomy
    contexts = [
        {
            name: values[random.integers(len(values))]
            for name, values in rules.contexts.items()
            if random.random() < 0.6
        }
        for _ in range(CASE_COUNT)
    ]
    trait_probabilities = np.hstack(
        [random.dirichlet([0.5] * len(values), CASE_COUNT) for values in rules.traits.values()]
    )
    group_novelty = {group: generate_probabilities(1)[:, 0] for group in taxonomy.groups}
    evidence = Evidence(
        generate_log_likelihoods(len(taxonomy.leaves)),
        generate_log_likelihoods(len(rules.trait_values)),
        contexts,
    )
    return evidence, NetworkSignals(
        inject_extreme_values(trait_probabilities),
        generate_probabilities(len(taxonomy.leaves)),
        group_novelty,
    )


def evaluate_for_verdict(formula, answer, case_index, posterior, rules):
    """Evaluates `formula` on the computed floats, for every value of the unset contexts."""

    def evaluate_term(term):
        match term:
            case f.Number(number):
                return float(number)
            case f.Conflict():
                return posterior.conflict[case_index]
            case f.Novelty(group):
                return posterior.novelty[group][case_index]
            case f.Seen(trait, trait_value):
                return snap_to_decimals(
                    posterior.trait_probabilities[case_index, rules.trait_values.index((trait, trait_value))]
                )
            case f.Probability(f.IsA(name)):
                return min(
                    1.0,
                    snap_to_decimals(posterior.leaves[case_index, rules.taxonomy.leaf_ranges[name]].sum()),
                )
            case f.Probability(f.Has(trait, values)):
                columns = sorted(rules.trait_values.index((trait, trait_value)) for trait_value in values)
                return min(1.0, snap_to_decimals(posterior.traits[case_index, columns].sum()))
        return next(
            probabilities[case_index]
            for formula, probabilities in posterior.formulas.items()
            if substitute_values(formula, {}) == term.formula
        )

    def evaluate_atom(node):
        if isinstance(node, f.Answer):
            return rules.taxonomy.is_a(answer, node.name)
        return bool(COMPARISONS[node.operator](evaluate_term(node.left), evaluate_term(node.right)))

    contexts = posterior.contexts[case_index]
    unset_contexts = {
        name: rules.contexts[name] for name in f.collect_contexts(formula) if name not in contexts
    }
    return all(
        evaluate_formula(substitute_values(formula, {**contexts, **completion}), evaluate_atom)
        for completion in enumerate_assignments(unset_contexts)
    )


def assert_conditions_and_count_answers(rules, thresholds, seed):
    engine = DecisionEngine(rules, thresholds)
    with np.errstate(divide="ignore"):
        evidence, network_signals = generate_network_outputs(np.random.default_rng(seed), rules)
    verdicts = engine.compute_verdicts(evidence, [""] * CASE_COUNT, network_signals=network_signals)
    posterior = engine.infer_posterior(evidence, network_signals)
    for case_index, verdict in enumerate(verdicts):
        if verdict.answer is None:
            assert verdict.reasons
            continue
        assert verdict.probability >= float(rules.confidence)
        for formula in [
            condition.formula for condition in build_acceptance_conditions(verdict.answer, rules, thresholds)
        ]:
            assert evaluate_for_verdict(formula, verdict.answer, case_index, posterior, rules), (
                formula,
                verdict,
            )
    return sum(verdict.answer is not None for verdict in verdicts)


def test_answers_meet_conditions_of_random_files():
    files = [parse_rules(generate_rule_file(seed)) for seed in range(60)]
    thresholds = Thresholds(confidence=0.85, novelty=0.9, group_novelty=0.8, conflict=0.999)
    answer_counts = [
        assert_conditions_and_count_answers(rules, thresholds, seed)
        for seed, rules in enumerate(files)
        if rules.taxonomy.members
    ]
    assert sum(answer_counts) > 1000, "too few answers to exercise the acceptance conditions"


@pytest.mark.parametrize("seed", range(3))
def test_answers_meet_conditions_of_bundled_file(seed):
    assert (
        assert_conditions_and_count_answers(
            read_rules(get_bundled_path("rules", "mammals.rules")), Thresholds(novelty=0.9), seed
        )
        > 20
    )


def test_proved_claim_holds_at_confidence_threshold():
    text = "classes r { cat, horse }\ntrait hooves\nrule hooves <-> horse\nconfidence 0.9\n"
    rules = parse_rules(text + "prove answer(cat) -> p(hooves) <= 0.1")
    assert verify(rules).ok
    log_odds = np.log(9) + np.arange(-40, 40) * 2.0**-52
    log_class = np.column_stack([log_odds, np.zeros_like(log_odds)])
    evidence = Evidence(log_class, np.zeros_like(log_class), [{}] * len(log_odds))
    cat_verdicts = [
        verdict
        for verdict in DecisionEngine(rules).compute_verdicts(evidence, [""] * len(log_odds))
        if verdict.answer == "cat"
    ]
    assert cat_verdicts and all(verdict.p["hooves"] <= 0.1 for verdict in cat_verdicts)


def generate_proved_claims(seed):
    """Returns random rules and the signal claims that they prove, or None for a file without classes."""
    rules = parse_rules(generate_rule_file(seed))
    if not rules.taxonomy.members:
        return None
    root, answers = f.Answer(rules.taxonomy.root), rules.taxonomy.answers
    # Guards and hard rules yield claims that pass, which few random formulas do.
    formulas = [claim.formula for claim in rules.claims if f.uses_signals(claim.formula)]
    formulas += [guard.formula for guard in rules.guards]
    for rule in rules.rules:
        if rule.weight is None and isinstance(rule.formula, f.Implies):
            premise, conclusion = f.Probability(rule.formula.premise), f.Probability(rule.formula.conclusion)
            formulas.append(f.Compare(premise, "<=", conclusion))
    formulas += [f.Implies(root, formula) for formula in formulas]
    formulas += [
        f.Implies(f.Compare(f.Probability(f.IsA(answer)), ">=", f.Number(1)), f.Answer(answer))
        for answer in answers
    ]
    checks = verify(replace(rules, claims=tuple(Claim("prove", formula) for formula in formulas))).checks
    proved = tuple(check.statement for check in checks if (check.kind, check.status) == ("prove", "passed"))
    return replace(rules, claims=()), proved


def generate_inputs(seed, rules):
    """Returns evidence, and network signals that reject a random 20% of the cases for each answer."""
    random = np.random.default_rng(seed)
    with np.errstate(divide="ignore"):
        evidence, network_signals = generate_network_outputs(random, rules)
    rejected = {answer: random.random(CASE_COUNT) < 0.2 for answer in rules.taxonomy.answers}
    return evidence, replace(
        network_signals, rejections=lambda answer: [Rejection(rejected[answer], "ill_conditioned", "")]
    )


@pytest.fixture(scope="module")
def proved_claims():
    """By seed: rules without claims, and the claims that they prove."""
    mammals = read_rules(get_bundled_path("rules", "mammals.rules"))
    claims = tuple(claim for claim in mammals.claims if f.uses_signals(claim.formula))
    generated = {seed: pair for seed in range(1, 20) if (pair := generate_proved_claims(seed))}
    return {0: (replace(mammals, claims=()), claims), **generated}


@pytest.mark.parametrize("full_precision", [False, True], ids=["rounded", "unrounded"])
def test_adding_proved_claims_changes_no_verdict(proved_claims, full_precision):
    answer_count, context_counts = 0, set()
    for seed, (rules, claims) in proved_claims.items():
        evidence, network_signals = generate_inputs(seed, rules)
        expected, actual = (
            DecisionEngine(variant).compute_verdicts(
                evidence, [""] * CASE_COUNT, full_precision, network_signals
            )
            for variant in (rules, replace(rules, claims=claims))
        )
        assert list(map(repr, actual)) == list(map(repr, expected)), seed  # by repr, as NaN != NaN
        answer_count += sum(verdict.answer is not None for verdict in actual) if claims else 0
        context_counts |= {len(contexts) for contexts in evidence.contexts if claims and rules.contexts}
    assert answer_count > 300 and context_counts == {0, 1, 2}


def test_proved_claims_hold_for_answers_and_abstentions(proved_claims):
    checked_count = Counter()
    for seed, (rules, claims) in proved_claims.items():
        evidence, network_signals = generate_inputs(seed, rules)
        engine = DecisionEngine(rules)
        verdicts = engine.compute_verdicts(evidence, [""] * CASE_COUNT, network_signals=network_signals)
        formulas = collect_probability_queries([claim.formula for claim in claims], rules)
        posterior = replace(
            engine.infer_posterior(evidence, network_signals),
            formulas=engine.program.believe(evidence, formulas).formulas,
        )
        # Rounding removes float noise from p(A) <= p(B), but can falsify a strict p(A) > 0.
        exact, rounded = SignalEvaluator(rules, posterior), SignalEvaluator(rules, posterior, decimals=9)
        truth_values = {
            (claim, answer): exact.evaluate_formula(claim.formula, answer)
            | rounded.evaluate_formula(claim.formula, answer)
            for claim in claims
            for answer in {verdict.answer for verdict in verdicts}
        }
        in_range = np.column_stack(
            [posterior.trait_probabilities, posterior.conflict, *posterior.novelty.values()]
        )
        has_posterior = ~posterior.impossible & ((in_range >= 0) & (in_range <= 1)).all(axis=1)
        for case_index in np.flatnonzero(has_posterior):
            answer = verdicts[case_index].answer
            for claim in claims:
                if evidence.contexts[case_index].keys() >= set(f.collect_contexts(claim.formula)):
                    assert truth_values[claim, answer][case_index], (seed, claim, verdicts[case_index])
                    checked_count[answer is None] += 1
    assert min(checked_count[True], checked_count[False]) > 500
