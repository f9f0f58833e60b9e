"""Scaling on large rule files, measured in solver queries instead of seconds."""

import pytest

from hybrid.language import parse_rules
from hybrid.pipeline.verify import verify
from hybrid.smt.budget import TimeBudget
from hybrid.smt.solver import Solver
from hybrid.verification.model_rotation import find_necessary_rules

TRAITS = "trait " + ", ".join(f"t{t}" for t in range(200))
CLASSES = "classes thing {c0, c1, c2}"
FILES = {
    "hard": [
        CLASSES,
        TRAITS,
        *(f"rule c{c} -> {'not ' * (t % 3 == c)}t{t}" for c in range(3) for t in range(200)),
    ],
    "soft": [CLASSES, TRAITS, *(f"rule c{c} -> t{t} @ 0.{c + 6}" for c in range(3) for t in range(200))],
    "chain": [TRAITS, *(f"rule t{t} -> t{t + 1}" for t in range(199))],
}


@pytest.mark.parametrize("name", FILES)
def test_query_count_is_independent_of_rule_count(name, monkeypatch):
    queries, is_satisfiable = [], Solver.is_satisfiable
    monkeypatch.setattr(
        Solver, "is_satisfiable", lambda *arguments: queries.append(1) or is_satisfiable(*arguments)
    )
    report = verify(parse_rules("\n".join(FILES[name])))
    assert {check.status for check in report.checks} == {"passed"}
    assert len(queries) < 20


def test_model_rotation_requires_a_single_violated_rule():
    rules = parse_rules("trait a, b, c\nrule a\nrule a or b\nrule not c\nrule b @ 0.9\nrule c @ 0.9")
    assert find_necessary_rules(rules, [{"a": True, "b": False, "c": False}]) == {2, 3}


def test_pass_timeout_warns_with_unexamined_rule_count(monkeypatch):
    monkeypatch.setattr(TimeBudget, "start_pass_timer", lambda self: lambda: False)
    report = verify(parse_rules("trait a, b\nrule a\nrule a or b\nrule not a -> b\nprove a"))
    warnings = {check.kind: check.message for check in report.checks if check.status == "warning"}
    assert report.ok
    assert "3 of the rules not examined" in warnings["redundant"]
    assert "1 of the rules not examined" in warnings["vacuous"]
