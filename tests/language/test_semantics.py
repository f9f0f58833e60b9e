"""The syntax trees that valid text parses to."""

import subprocess
import sys
from fractions import Fraction

import pytest

from hybrid.language import parse_rules, read_rules, show
from hybrid.language.formulas import (
    And,
    Answer,
    Compare,
    Conflict,
    Count,
    Given,
    Has,
    Iff,
    Implies,
    IsA,
    Not,
    Novelty,
    Number,
    Or,
    Probability,
    Seen,
    Truth,
)
from hybrid.language.statements import Origin, Prior

DECLARATIONS = """classes animal { bird { owl, ... }, cat }
trait a, b, c, p, seen, answer
trait size in {small, large}
trait legs in {0, 2, 4}
context night
"""
a, b, c = map(Has, "abc")


def parse_formula(text):
    return parse_rules(f"{DECLARATIONS}prove {text}").claims[0].formula


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("not a and b or c", Or((And((Not(a), b)), c))),
        ("a or b and c", Or((a, And((b, c))))),
        ("a -> b -> c", Implies(a, Implies(b, c))),
        ("(a -> b) -> c", Implies(Implies(a, b), c)),
        ("a or b -> c <-> a", Iff(Implies(Or((a, b)), c), a)),
        ("size != small", Not(Has("size", ("small",)))),
        ("not size in {large, small}", Not(Has("size", ("large", "small")))),
        ("a = false and night", And((Has("a", (False,)), Given("night")))),
        ("exactly(1, a, true, other_bird)", Count("exactly", 1, (a, Truth(True), IsA("other_bird")))),
        ("p and seen and answer", And((Has("p"), Has("seen"), Has("answer")))),
        ("answer(bird) -> novelty < conflict", Implies(Answer("bird"), Compare(Novelty(), "<", Conflict()))),
        ("0.1 >= p(p)", Compare(Number(Fraction(1, 10)), ">=", Probability(Has("p")))),
        ("seen(legs = 2) != seen(seen)", Compare(Seen("legs", "2"), "!=", Seen("seen"))),
    ],
)
def test_formula_parses_to_tree_and_prints_back(text, tree):
    assert parse_formula(text) == tree
    assert show(tree) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("not size = small", "size != small"),
        ("NOT Size IN {SMALL,}", "size != small"),
        ("legs >= 2", "legs in {2, 4}"),
        ("legs = 02", "legs = 2"),
        ("a = TRUE", "a"),
        ("a->b<->c", "a -> b <-> c"),
        ("(a # why (\n\n and\tb)", "a and b"),
        ("P (OWL)>.5", "p(owl) > 0.5"),
        ("p(owl) <= 1E-9", "p(owl) <= 1e-9"),
    ],
)
def test_alternative_spellings_print_canonically(text, expected):
    assert show(parse_formula(text)) == expected


def test_members_are_separated_by_commas_or_newlines():
    taxonomy = parse_rules("classes a {\n b { c\n d,\n }\n e\n { f, ... } # note\n\n ...\n}").taxonomy
    assert taxonomy.members == {"a": ("b", "e", "other_a"), "b": ("c", "d"), "e": ("f", "other_e")}
    assert taxonomy.other_leaves == {"other_a", "other_e"}


def test_statement_order_is_free_and_domain_applies_to_every_name():
    rules = parse_rules("prior CAT 2.5 when b = y\ncontext a, b in {x, Y}\nconfidence .9\nclasses r { Cat }")
    assert rules.contexts == {"a": ("x", "Y"), "b": ("x", "Y")}
    assert rules.priors == (Prior("Cat", Fraction(5, 2), Given("b", ("Y",))),)
    assert rules.confidence == Fraction(9, 10)


def test_given_clause_is_stored_verbatim():
    text = "test given a, not b, c = .9, legs.2 = 0.7, class.owl = 0.6, size = small expect p(owl) > 0"
    facts = {"a": "true", "b": "false", "c": ".9", "legs.2": "0.7", "class.owl": "0.6", "size": "small"}
    assert dict(parse_rules(DECLARATIONS + text).tests[0].given) == facts


def test_statements_record_source_location_and_text():
    rules = parse_rules(
        DECLARATIONS + "\n  RULE cat: (a   # first\n  -> b) @ 0.9  # second\nrule c", "x.rules"
    )
    assert rules.rules[0].origin == Origin("x.rules", 7, "(a -> b) @ 0.9")
    assert [rule.name for rule in rules.rules] == ["cat", "line 9"]
    assert rules.declaration_origins["legs"].line == 4


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_byte_order_mark_and_newlines_are_normalized(tmp_path, newline):
    path = tmp_path / "x.rules"
    path.write_bytes(f"{DECLARATIONS}rule\ta\u00a0->\tb\n".replace("\n", newline).encode("utf-8-sig"))
    assert read_rules(path) == parse_rules(f"{DECLARATIONS}rule a -> b")
    assert read_rules(path).rules[0].name == "line 6"


@pytest.mark.parametrize(
    ("declared", "used"),
    [("Größe", "GRÖSSE"), ("élan", "E\u0301lan"), ("हिरण", "हिरण"), ("鹿", "鹿"), ("_1", "_1")],
)
def test_unicode_names_are_resolved(declared, used):
    assert parse_rules(f"trait {declared}\nrule {used}").rules[0].formula == Has(declared)


def test_parsing_imports_neither_torch_nor_z3():
    text = DECLARATIONS + "test given a expect p(b) > 0"
    script = f"import hybrid, sys; hybrid.parse_rules({text!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"lark", "torch", "z3"} & set(loaded.stdout.split()) == {"lark"}
