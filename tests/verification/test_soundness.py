"""A timeout, or an example that fails replay, never yields a passed check."""

import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import pytest
import z3

from hybrid.errors import HybridError, UsageError
from hybrid.language import parse_rules
from hybrid.language.acceptance import Thresholds
from hybrid.pipeline.verify import verify
from hybrid.smt import encoding, world_solver
from hybrid.smt.budget import TimeBudget, UndecidedError
from hybrid.smt.minimal_core import shrink_core
from hybrid.smt.solver import Solver
from hybrid.verification import cache, require_verified_rules, suite

VALID_RULES = (
    "classes pet { cat, horse }\ntrait hooves\nrule hooves -> horse\nprove answer(cat) -> p(hooves) <= 0.2\n"
)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def suite_runs(monkeypatch):
    """A list with one element per call of `CheckSuite.run_required_checks`."""
    runs, run_required_checks = [], suite.CheckSuite.run_required_checks
    monkeypatch.setattr(
        suite.CheckSuite, "run_required_checks", lambda self: runs.append(self) or run_required_checks(self)
    )
    return runs


def test_timeout_leaves_only_its_own_check_undecided(run_checks, pigeonhole_rules):
    checks = run_checks(pigeonhole_rules + "prove hard: not crowded\npossible easy: not crowded", timeout=2)
    assert (checks["prove hard"].status, checks["prove hard"].ok) == ("undecided", False)
    assert "no answer in 2 s" in checks["prove hard"].message
    assert checks["possible easy"].status == "passed"


@pytest.mark.parametrize("reals", [False, True])
def test_solver_retains_assertions_and_scopes_after_timeout(monkeypatch, reals):
    solver = Solver("(declare-const a Bool)(assert (not a))", TimeBudget(), reals=reals)
    solver.add_script("(declare-const b Bool)(declare-const c Bool)(assert (not b))")
    with solver.push_scope("(assert (not c))"):
        with monkeypatch.context() as patch, pytest.raises(UndecidedError, match="no answer"):
            patch.setattr(z3, "Z3_solver_check_assumptions", lambda *_: z3.Z3_L_UNDEF)
            patch.setattr(z3.Solver, "reason_unknown", lambda _: "timeout")
            solver.is_satisfiable()
        assert [solver.is_satisfiable([name]) for name in "abc"] == [False, False, False]
    assert [solver.is_satisfiable([name]) for name in "abc"] == [False, False, True]


def test_unknown_solver_result_is_undecided(run_checks, monkeypatch):
    monkeypatch.setattr(z3, "Z3_solver_check_assumptions", lambda *_: z3.Z3_L_UNDEF)
    assert {check.status for check in run_checks(VALID_RULES).values()} == {"undecided"}


@pytest.mark.parametrize("claim", ["possible x: cat and hooves", "prove x: answer(cat) -> p(hooves) <= 0.2"])
def test_example_violating_a_rule_fails_replay(run_checks, monkeypatch, claim):
    monkeypatch.setattr(
        world_solver, "make_conditional_on_contexts", lambda formula, rules: encoding.Truth(True)
    )
    check = run_checks(VALID_RULES + claim)[claim.partition(":")[0]]
    assert (check.status, check.example) == ("undecided", None)


def test_example_violating_the_goal_fails_replay(run_checks, monkeypatch):
    monkeypatch.setattr(encoding, "_format_real", lambda number: "0.5" if number < 1 else "1.0")
    monkeypatch.setattr(encoding.OrderEncoding, "encode_membership", lambda self, values: "true")
    checks = run_checks("classes r { a, b }\ntrait t\npossible x: t\npossible y: answer(a) and p(a) <= 0.5")
    assert checks["possible x"].status == checks["possible y"].status == "undecided"


def test_core_remains_sufficient_after_timeout(caplog):
    calls = iter(range(4))

    def is_sufficient(subset):
        if next(calls, None) is None:
            raise UndecidedError("timed out")
        return {3, 70} <= set(subset)

    assert {3, 70} <= set(shrink_core(range(100), is_sufficient)) < set(range(100))
    assert "may not be minimal" in caplog.text


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_timeout_must_be_positive(timeout):
    with pytest.raises(UsageError, match="timeout"):
        verify(parse_rules(VALID_RULES), timeout=timeout)


def test_success_cached_in_format_1_is_not_reused(cache_directory, monkeypatch):
    rules = parse_rules(VALID_RULES + "prove p(cat) >= 0.95 -> answer(cat)")
    with monkeypatch.context() as previous_release:
        previous_release.setattr(cache, "FORMAT", 1)
        cache.VerificationCacheEntry(rules, None).record_success()
        require_verified_rules(rules)
    with pytest.raises(HybridError, match="abstention"):
        require_verified_rules(rules)


def test_verification_error_cites_lines_on_every_call(cache_directory):
    for _ in range(2):
        with pytest.raises(
            HybridError, match=r"(?s)reachable cat.*:3: rule hooves -> horse.*:5: rule cat -> hooves"
        ):
            require_verified_rules(parse_rules(VALID_RULES + "rule cat -> hooves"))


def test_warnings_do_not_raise(cache_directory, suite_runs):
    require_verified_rules(parse_rules(VALID_RULES + "rule hooves -> horse"))
    assert len(suite_runs) == 1


def test_cache_is_keyed_by_rules_and_thresholds(cache_directory, suite_runs):
    rules = parse_rules(VALID_RULES)
    require_verified_rules(rules)
    require_verified_rules(parse_rules(VALID_RULES + "# the same rules", "elsewhere.rules"))
    assert len(suite_runs) == 1
    require_verified_rules(rules, Thresholds(confidence=0.9))
    require_verified_rules(rules, Thresholds(confidence=0.9, traits_without_heads=frozenset({"hooves"})))
    assert len(suite_runs) == 3
    for changed in replace(rules, rules=()), replace(rules, confidence=Fraction(3, 5)):
        with pytest.raises(HybridError):
            require_verified_rules(changed)


def test_verify_caches_success_but_not_failure(cache_directory, suite_runs):
    valid_rules, invalid_rules = parse_rules(VALID_RULES), parse_rules(VALID_RULES + "prove hooves")
    assert verify(valid_rules, timeout=60) and not verify(invalid_rules)
    require_verified_rules(valid_rules)
    assert len(suite_runs) == 2
    with pytest.raises(HybridError):
        require_verified_rules(invalid_rules)


def test_corrupt_or_unwritable_cache_is_ignored(cache_directory, suite_runs, monkeypatch):
    require_verified_rules(parse_rules(VALID_RULES))
    [entry] = (cache_directory / "verified").iterdir()
    entry.write_bytes(b"\xff")
    require_verified_rules(parse_rules(VALID_RULES))
    monkeypatch.setenv("HYBRID_CACHE", str(entry))
    require_verified_rules(parse_rules(VALID_RULES))
    assert len(suite_runs) == 3


def test_cache_hit_does_not_import_z3(cache_directory):
    require_verified_rules(parse_rules(VALID_RULES))
    program = (
        "import sys, hybrid.verification as v, hybrid.language as l;"
        f"v.require_verified_rules(l.parse_rules({VALID_RULES!r})); print('z3' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
