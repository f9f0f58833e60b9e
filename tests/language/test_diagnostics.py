"""The codes, locations and hints of rule-file diagnostics."""

import pickle

import pytest

from hybrid.language import RuleError, parse_rules, read_rules, show, unparse
from hybrid.language.evaluation import holds_in_world
from hybrid.language.limits import MAX_BYTES, MAX_DIAGNOSTICS, MAX_NESTING, MAX_RULES

DECLARATIONS = """classes mammal { ungulate { horse, ... }, felid { cat } }
trait hooves, stripes
trait size in {small, large}
context region in {africa, europe}
rule hoofed: hooves -> ungulate
"""


def collect_diagnostics(text):
    with pytest.raises(RuleError) as exc_info:
        parse_rules(text)
    return exc_info.value.problems


# ‸ marks where the caret should start.
@pytest.mark.parametrize(
    ("marked", "code", "hint"),
    [
        ("rule ‸hoofs -> horse", "unknown-name", "did you mean `hooves`?"),
        ("rule cat -> ‸small", "unknown-name", "`size = small`"),
        ("rule ‸other_felid -> stripes", "unknown-name", "add `...`"),
        ("rule ‸wings", "unknown-name", "declare it"),
        ("trait ‸Horse", "duplicate", "already a class, from line 1"),
        ("trait ‸other_ungulate", "duplicate", "already a class"),
        ("trait colour in {red, ‸RED}", "duplicate", "remove one"),
        ("rule ‸HOOFED: hooves", "duplicate", "line 5"),
        ("classes ‸bird { owl }", "duplicate", "line 1"),
        ("confidence 0.9\nconfidence ‸0.7", "duplicate", "line 6"),
        ("trait ‸prior", "reserved", "`prior_`"),
        ("context a, ‸ID", "reserved", "`ID_`"),
        ("trait kind in {a, ‸class}", "reserved", "`class_`"),
        ("rule ‸true: hooves", "reserved", "`true_`"),
        ("rule ‸class = horse", "reserved", "name the class alone"),
        ("rule size = ‸smal", "unknown-value", "did you mean `small`?"),
        ("rule size in {small, ‸africa}", "unknown-value", "small, large"),
        ("rule hooves = ‸1", "unknown-value", "true, false"),
        ("trait legs in {2, 4}\nrule legs > ‸4", "unknown-value", "2, 4"),
        ("trait legs in {‸2.5}", "bad-value", "whole number"),
        ("rule ‸size -> cat", "needs-value", "small, large"),
        ("rule hooves @ ‸1", "range", "leave out the `@`"),
        ("rule hooves @ ‸0", "range", "`not`"),
        ("rule hooves @ ‸0.99999999999999999999", "range", "leave out the `@`"),
        ("rule hooves @ ‸90", "range", "`0.9`"),
        ("rule hooves @ ‸90%", "percent", "`0.9`"),
        ("confidence ‸85 %", "percent", "`0.85`"),
        ("rule hooves @ 0‸,9", "syntax", "with a point"),
        ("prior horse ‸-2", "range", "rule not horse"),
        ("confidence ‸0.5", "range", "0.9"),
        ("rule at_most(‸1.5, hooves)", "range", "whole number"),
        ("rule hooves ‸=> horse", "operator", "`->`"),
        ("rule hooves ‸&& horse", "operator", "`and`"),
        ("rule ‸!hooves", "operator", "`not`"),
        ("rule size ‸== small", "operator", "`=`"),
        ("rule hooves ‸→ horse", "operator", "`->`"),
        ("rule hooves‸→horse", "character", "`->`"),
        ("rule hooves ‸implies horse", "syntax", "`->`"),
        ("rule ‸(hooves or (cat)\nrule stripes", "unclosed", "`)`"),
        ("trait colour in ‸{red, blue)", "unclosed", "`}`"),
        ("rule (hooves)‸)", "syntax", "closes nothing"),
        ("rule cat <-> horse ‸<-> hooves", "syntax", "does not chain"),
        ("rule hooves ->‸", "syntax", "next line"),
        ("trait long ‸neck\nrule long -> neck", "syntax", "`long_neck`"),
        ("trait long‸-neck", "character", "letters, digits"),
        ("trait ‸3toes", "syntax", "digit"),
        ("rule hooves‸;", "character", "needs no mark"),
        ("‸// note", "character", "`#`"),
        ("‸trat mane\nrule mane", "statement", "`trait`"),
        ("‸hooves -> horse", "statement", "rule"),
        ("guard answer(cat) ‸@ 0.9", "syntax", "only a `rule`"),
        ("include ‸other.rules", "syntax", '"other.rules"'),
        ("rule region = europe -> not horse @ ‸0.9", "soft-without-trait", "`prior`"),
        ("prior ‸hooves 2", "wrong-kind", "soft rule"),
        ("rule ‸cat = true", "wrong-kind", "`not cat`"),
        ("guard ‸hooves > 0.5", "wrong-kind", "`p(hooves)`"),
        ("guard seen(‸cat) > 0.5", "wrong-kind", "`p(cat)`"),
        ("guard answer(‸hooves)", "wrong-kind", "`seen(…)`"),
        ("prior cat 2 when ‸hooves", "misplaced", "`rule`"),
        ("rule ‸p(cat) > 0.5", "misplaced", "`guard`"),
        ("guard answer(cat) -> not ‸hooves", "misplaced", "`p(hooves) > 0.5`"),
        ("prove ‸cat -> novelty < 1", "misplaced", "`answer(cat)`"),
        ("test given hooves expect ‸horse", "misplaced", "`p(horse) > 0.5`"),
        ("guard p(‸answer(cat)) > 0", "misplaced", "classes, traits and contexts"),
        ("test given ‸hoofs expect true", "unknown-name", "`hooves`"),
        ("test given stripes, ‸hooves = 2 expect true", "evidence", "`hooves = 0.9`"),
        ("test given ‸size = huge expect true", "evidence", "`size = small`"),
        ("test given class.‸hors = 0.5 expect true", "unknown-name", "`horse`"),
        ("test given size.‸smal = 0.5 expect true", "unknown-value", "`small`"),
        ("test given ‸class.felid = 0.5 expect true", "evidence", "`size.small = 0.7`"),
        ("test given hooves, not ‸hooves expect true", "duplicate", "remove one"),
        ("prior cat ‸1e999999999999999999999", "limit", "1e300"),
        ("rule hooves @ ‸1e-301", "limit", "1e-300"),
        pytest.param(f"rule at_most(‸{'9' * 5000}, hooves)", "limit", "400 digits", id="long number"),
    ],
)
def test_single_error_gives_one_located_diagnostic(marked, code, hint):
    lines = (DECLARATIONS + marked).partition("‸")[0].split("\n")
    [diagnostic] = collect_diagnostics(DECLARATIONS + marked.replace("‸", ""))
    assert (diagnostic.code, diagnostic.line, diagnostic.column) == (code, len(lines), len(lines[-1]) + 1)
    assert hint in diagnostic.hint


@pytest.mark.parametrize(
    ("text", "code", "offending_text"),
    [
        ("classes a { b {}, c }", "empty-group", "b"),
        ("classes a { b { a } }", "duplicate", "a"),
        ("classes a { ..., ... }", "duplicate", "..."),
        ("classes a {\n b\n test\n}", "reserved", "test"),
        ("classes a {\n b { c\n}\nprior c 2", "unclosed", "{"),
    ],
)
def test_taxonomy_errors_are_reported(text, code, offending_text):
    assert [(diagnostic.code, diagnostic.offending_text) for diagnostic in collect_diagnostics(text)] == [
        (code, offending_text)
    ]


def test_all_diagnostics_are_printed_in_source_order():
    with pytest.raises(RuleError) as exc_info:
        parse_rules("rule\t鹿 => hoofs\nrule (鹿\ntrait 鹿, hooves  # \x1b[2J", "a.rules")
    assert exc_info.value.exit_status == 2
    assert str(exc_info.value).splitlines() == [
        "a.rules:1:8: `=>` is not part of this language",
        "    rule 鹿 => hoofs",
        "            ^^",
        "    hint: write `->`",
        "",
        "a.rules:1:11: `hoofs` is not declared",
        "    rule 鹿 => hoofs",
        "               ^^^^^",
        "    hint: did you mean `hooves`?",
        "",
        "a.rules:2:6: this `(` is never closed",
        "    rule (鹿",
        "         ^",
        "    hint: add a `)`",
        "",
        "3 errors",
    ]
    assert (
        pickle.loads(pickle.dumps(exc_info.value)).problems == exc_info.value.problems
    )  # worker processes pickle it


def test_diagnostics_replace_control_characters():
    assert "\x1b" not in str(collect_diagnostics("rule \x1b[2J")[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("trait a\ntrait é".encode("cp1252"), "line 2 is not UTF-8"),
        (MAX_BYTES + 1, "10 MB"),
    ],
)
def test_unreadable_file_raises_rule_error(tmp_path, content, message):
    if content:
        (tmp_path / "x.rules").write_bytes(bytes(content))
    with pytest.raises(RuleError, match=f"x.rules: .*{message}"):
        read_rules(tmp_path / "x.rules")


NESTINGS = {
    "brackets": ("(", ")"),
    "not": ("not ", ""),
    "arrows": ("a -> ", ""),
    "and": ("(a and ", ")"),
    "counts": ("at_least(1, a, ", ")"),
}


@pytest.mark.parametrize(("left", "right"), NESTINGS.values(), ids=NESTINGS)
def test_formula_nesting_limit_is_enforced(left, right):
    def make_nested_text(depth):
        return f"trait a\nrule {left * depth}a{right * depth}"

    rules = parse_rules(make_nested_text(MAX_NESTING))
    formula = rules.rules[0].formula
    reparsed = parse_rules(unparse(rules)).rules[0].formula
    assert {formula} == {reparsed} and show(formula) == show(reparsed)
    assert holds_in_world(formula, {"a": True}, rules.taxonomy)
    for depth in (MAX_NESTING + 1, 500_000):
        [diagnostic] = collect_diagnostics(make_nested_text(depth))
        assert diagnostic.code == "limit" and len(str(diagnostic)) < 1000


def test_taxonomy_nesting_limit_is_enforced():
    def make_nested_text(depth):
        return f"classes {''.join(f'g{level} {{ ' for level in range(depth))} leaf {'}' * depth}"

    rules = parse_rules(make_nested_text(MAX_NESTING))
    assert len(parse_rules(unparse(rules)).taxonomy.lineage["leaf"]) == MAX_NESTING + 1
    assert collect_diagnostics(make_nested_text(MAX_NESTING + 1))[0].code == "limit"


def test_operand_count_does_not_count_as_nesting():
    rules = parse_rules(f"trait a\nrule {' or '.join(['(a and not a)'] * 2000)}")
    assert len(rules.rules[0].formula.operands) == 2000


def test_rule_count_limit_is_enforced():
    text = "trait a\n" + "rule a\n" * MAX_RULES
    assert len(parse_rules(text).rules) == MAX_RULES
    assert [(diagnostic.code, diagnostic.line) for diagnostic in collect_diagnostics(text + "rule a")] == [
        ("limit", MAX_RULES + 2)
    ]


def test_diagnostic_count_is_capped():
    assert len(collect_diagnostics("rule x\n" * 5000)) == MAX_DIAGNOSTICS


@pytest.mark.parametrize("declaration", ["trait red, round;", "trait red; round", "context red, round."])
def test_invalid_character_in_declaration_gives_one_diagnostic(declaration):
    assert len(collect_diagnostics(f"{declaration}\nrule red -> round")) == 1
