import os
from functools import partial

import pytest
import z3

from hybrid.language import parse_rules
from hybrid.language.acceptance import Thresholds
from hybrid.language.formulas import Not
from hybrid.pipeline.verify import verify
from tests.verification.brute_force import BruteForceVerifier
from tests.verification.random_files import generate_rule_file

FITTED_THRESHOLDS = Thresholds(
    confidence=0.85, group_confidence=0.95, novelty=0.5, group_novelty=0.8, conflict=0.2
)
SEEDS = range(int(os.environ.get("HYBRID_TEST_FILES", 100)))


def get_reference_check(check, oracle):
    """Returns the oracle's version of `check`, as a function of the active lines, or None."""
    match check.kind:
        case "consistent":
            return oracle.is_consistent
        case "reachable":
            return partial(oracle.is_reachable, check.name)
        case "answerable":
            return partial(oracle.is_answerable, check.name)
        case "possible":
            return partial(oracle.is_possible, check.statement.formula)
        case "prove" if check.statement:
            return lambda: not oracle.is_possible(Not(check.statement.formula))
    return None


def get_warnings(report, kind):
    return [check for check in report.checks if (check.kind, check.status) == (kind, "warning")]


@pytest.mark.parametrize("seed", SEEDS)
def test_checks_match_brute_force(seed):
    rules, thresholds = parse_rules(generate_rule_file(seed)), FITTED_THRESHOLDS if seed % 4 == 0 else None
    report, oracle = verify(rules, thresholds), BruteForceVerifier(rules, thresholds or Thresholds())

    for check in report.checks:
        assert check.status != "undecided", check
        for _, world in check.worlds:
            state = {name: world[name] for name in rules.contexts if name in world}
            assert {"class": "", **world} in oracle.enumerate_worlds(state)
        if not (reference_check := get_reference_check(check, oracle)):
            continue
        assert (check.status == "passed") == reference_check(), check
        if check.status == "failed" and check.kind != "prove":
            core_lines = set(check.lines) & oracle.lines
            assert not reference_check(core_lines), check
            assert all(reference_check(core_lines - {line}) for line in core_lines), check

    leaves = [leaf for leaf in rules.taxonomy.leaves if leaf]
    assert [check.name for check in report.checks if check.kind == "reachable"] == leaves
    answerable_names = {check.name for check in report.checks if check.kind == "answerable"}
    assert (
        answerable_names
        >= {leaf for leaf in leaves if oracle.is_reachable(leaf)} - rules.taxonomy.other_leaves
    )
    assert {
        line for check in get_warnings(report, "redundant") for line in check.lines
    } == oracle.find_redundant_rules()
    assert {
        line for check in get_warnings(report, "vacuous") for line in check.lines
    } == oracle.find_vacuous_statements()
    assert {
        group for check in get_warnings(report, "distinguishable") for group in check.alike
    } == oracle.find_indistinguishable_sets()
    for soft_rule in report.soft_rules:
        if soft_rule.effective is None:
            assert all(
                oracle.compute_effective_probability(soft_rule.rule, state) is None
                for state in oracle.get_states_for(soft_rule.rule.formula)
            )
        else:
            assert soft_rule.effective == pytest.approx(
                oracle.compute_effective_probability(soft_rule.rule, soft_rule.contexts)
            )


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_exported_obligations_match_check_results(seed, tmp_path):
    report = verify(
        parse_rules(generate_rule_file(seed)), FITTED_THRESHOLDS if seed % 4 == 0 else None, smtlib=tmp_path
    )
    is_passed = {}
    for path in tmp_path.iterdir():
        context = z3.Context()
        [outcome] = z3.Z3_eval_smtlib2_string(context.ref(), path.read_text()).split()
        assert outcome in ("sat", "unsat")
        _, kind, name = path.stem.split("-")
        is_passed[kind, name] = f"passes if this is {outcome}." in path.read_text()
    for check in report.checks:
        if check.kind not in ("distinguishable", "redundant", "vacuous"):
            assert is_passed[check.kind, check.name.replace(" ", "_")] == (check.status == "passed"), check


def test_random_files_cover_every_check_kind_and_status():
    reports = [verify(parse_rules(generate_rule_file(seed))) for seed in range(100)]
    outcomes = {(check.kind, check.status) for report in reports for check in report.checks}
    assert len(outcomes) == 2 * 8
