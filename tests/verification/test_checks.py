from dataclasses import replace

import pytest
import z3

from benchmarks import published_rules
from benchmarks.verification import generate_rules
from hybrid.io.paths import get_bundled_path
from hybrid.language import parse_rules, read_rules
from hybrid.language.acceptance import Thresholds
from hybrid.pipeline.verify import verify

PETS = "classes pet { felid { cat, lion }, horse }\ntrait hooves, stripes\n"


def get_unpassed_statuses(checks):
    return {title: check.status for title, check in checks.items() if check.status != "passed"}


def test_unreachable_class_reports_minimal_core():
    text = get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8")
    rules = parse_rules(text.replace("whiskers -> felid or rodent @ 0.9", "whiskers -> felid or rodent"))
    report = verify(replace(rules, tests=()))
    [seal] = [check for check in report.checks if check.name == "seal"]
    assert (seal.kind, seal.status, bool(report)) == ("reachable", "failed", False)
    assert [rule.origin.text for rule in seal.blame] == [
        "whiskers -> felid or rodent",
        "pinniped -> whiskers",
    ]


def test_inconsistency_reports_context_state(run_checks):
    text = "trait a\ncontext night\ncontext site in {1, 2}\nrule night -> a\nrule site = 2 -> not a\n"
    check = run_checks(text + "rule a or not a")["consistent"]
    assert (check.status, check.lines, check.example) == ("failed", [4, 5], {"night": True, "site": "2"})


def test_unset_context_disables_its_rules(run_checks):
    text = "trait a\ncontext night\nrule night -> a\nrule not night -> a\n"
    checks = run_checks(text + "prove x: a\nprove y: a or night and not night")
    assert get_unpassed_statuses(checks) == {"prove x": "failed"}
    assert checks["prove x"].example == {"a": False}


def test_unset_context_in_tautology_disables_rule(run_checks):
    text = "trait a\ncontext night\nrule (night or true) -> not a\nrule not a @ 0.9\nrule a @ 0.8"
    assert get_unpassed_statuses(run_checks(text)) == {}


def test_reachability_requires_all_contexts_set(run_checks):
    checks = run_checks(
        PETS + "context night\nrule night -> not lion\nrule not night -> not lion\npossible x: lion"
    )
    assert (checks["reachable lion"].status, checks["reachable lion"].lines) == ("failed", [4, 5])
    assert checks["possible x"].status == "passed"


def test_guard_is_quantified_over_unset_context(run_checks):
    guards = "context night\nguard night -> seen(hooves) < 0.5\nguard not night -> seen(hooves) > 0.5\n"
    checks = run_checks(PETS + guards + "prove x: answer(pet) -> seen(hooves) != 0.5")
    assert checks["prove x"].status == checks["answerable cat"].status == "passed"
    assert "night" in checks["answerable cat"].example


@pytest.mark.parametrize(("claim", "status"), [("<= 0.1", "passed"), ("< 0.1", "failed")])
def test_thresholds_use_exact_arithmetic(run_checks, claim, status):
    text = f"{PETS}rule hooves -> horse\nconfidence 0.9\nprove x: answer(cat) -> p(hooves) {claim}"
    assert run_checks(text)["prove x"].status == status


def test_signal_counterexample_is_marked_as_possibly_unrealizable(run_checks):
    check = run_checks(PETS + "prove x: answer(cat) -> p(cat) > 0.8")["prove x"]
    assert check.example == {"answer": "cat", "p(cat)": 0.8}
    assert "a real network may never" in check.message


def test_proofs_use_fitted_thresholds(run_checks):
    text = f"{PETS}prove sure: answer(cat) -> p(cat) >= 0.95\nprove near: answer(cat) -> novelty <= 0.9"
    assert get_unpassed_statuses(run_checks(text)).keys() >= {"prove sure", "prove near"}
    checks = run_checks(text, Thresholds(confidence=0.95, novelty=0.9))
    assert [checks[f"prove {name}"].status for name in ("sure", "near", "known regions")] == ["passed"] * 3


def test_known_regions_proof_fails_without_novelty_condition(run_checks, monkeypatch):
    from hybrid.verification import answer_search

    build_conditions = answer_search.build_acceptance_conditions
    monkeypatch.setattr(
        answer_search,
        "build_acceptance_conditions",
        lambda *arguments: [
            condition for condition in build_conditions(*arguments) if "region" not in condition.code
        ],
    )
    check = run_checks(PETS, Thresholds(novelty=0.9))["prove known regions"]
    assert check.status == "failed" and check.example["novelty"] > 0.9


def test_guard_on_trait_without_head_fails_answerable_check(run_checks):
    text = PETS + "guard answer(felid) -> seen(hooves) < 0.9\nguard p(stripes) < 0.9"
    checks = run_checks(
        text,
        Thresholds(
            traits_without_heads=frozenset({"hooves", "stripes"}), zero_shot_classes=frozenset({"lion"})
        ),
    )
    assert [title for title, check in checks.items() if not check.ok] == ["answerable cat"]
    assert checks["answerable cat"].lines == [3]


def test_claims_without_classes_cover_every_posterior(run_checks):
    checks = run_checks("trait a, b\nrule a -> b\nprove x: p(a) <= p(b)\nprove y: p(b) <= p(a)")
    assert get_unpassed_statuses(checks) == {"prove y": "failed"}


def test_vacuous_claim_passes_with_warning(run_checks):
    checks = run_checks(PETS + "rule hooves -> horse\nprove x: cat and hooves -> stripes")
    assert (checks["prove x"].status, checks["vacuous x"].status) == ("passed", "warning")
    assert [rule.origin.line for rule in checks["vacuous x"].because] == [3]


def test_expectations_are_evaluated_on_posterior(run_checks):
    text = PETS + (
        "rule hooves -> horse\n"
        "test right: given hooves expect p(horse) = 1 and answer(horse)\n"
        "test wrong: given hooves = false expect p(horse) = 0\n"
        "test empty: given hooves, cat expect p(lion) = 0\n"
        "test unsatisfiable: given hooves, cat expect conflict = 1"
    )
    checks = run_checks(text)
    assert [title for title, check in checks.items() if not check.ok] == ["test wrong", "test empty"]
    assert checks["test wrong"].example == {"p(horse)": pytest.approx(0.2)}


def test_included_statements_are_reported_separately(tmp_path):
    (tmp_path / "more.rules").write_text("\n\nrule cat -> hooves")
    (tmp_path / "main.rules").write_text(f'{PETS}include "more.rules"\nrule hooves -> horse')
    [cat] = [check.record() for check in verify(tmp_path / "main.rules").checks if not check.ok]
    assert cat["lines"] == [4]
    assert [(statement["file"], statement["line"]) for statement in cat["included"]] == [("more.rules", 3)]


def test_identifiers_are_escaped_in_smtlib(run_checks, tmp_path):
    text = "classes 動物 { 猫, ite }\ntrait xor, größe, x0, rule0\ncontext Real in {1, let}\n"
    text += "rule 猫 -> größe and exactly(1, xor, x0, rule0)\n"
    checks = run_checks(
        text + "prove é: Real = let and 猫 -> größe\nprove answer(猫) -> p(größe) >= 0.8", smtlib=tmp_path
    )
    assert get_unpassed_statuses(checks) == {}
    assert all(len(z3.parse_smt2_file(str(path))) for path in tmp_path.iterdir() if path.name.isascii())


def test_indistinguishable_class_list_is_truncated(run_checks):
    check = run_checks(f"classes r {{ {', '.join(f'c{index}' for index in range(200))} }}")["distinguishable"]
    assert check.message == "no rule tells apart c0, c1, c2, c3, c4 and 195 more"
    assert list(map(len, check.alike)) == [200]


def test_logically_equivalent_soft_rules_do_not_distinguish_classes(run_checks):
    text = PETS + "rule cat -> hooves or stripes @ 0.9\nrule lion -> not hooves and not stripes @ 0.1"
    assert run_checks(text)["distinguishable"].alike == (("cat", "lion"),)


def test_consistency_check_does_not_enumerate_context_states(run_checks):
    lines = [
        f"trait t{index}\ncontext c{index}\nrule c{index} <-> t{index}\nguard c{index} -> p(t{index}) > 0.5"
        for index in range(40)
    ]
    assert run_checks("\n".join([PETS, *lines]))["consistent"].status == "passed"
    checks = run_checks("\n".join([PETS, *lines, "rule not (t3 and t31)"]))
    assert checks["consistent"].example == {"c3": True, "c31": True}


def test_claims_with_many_terms_are_decided(run_checks):
    traits = [f"t{index}" for index in range(30)]
    bounds = " and ".join(f"p({trait}) <= 0.2" for trait in traits)
    rules = "".join(f"rule {trait} -> horse\n" for trait in traits)
    checks = run_checks(
        f"{PETS}trait {', '.join(traits)}\n{rules}prove x: answer(felid) -> {bounds}\nprove y: {bounds}"
    )
    assert (checks["prove x"].status, checks["prove y"].status) == ("passed", "failed")


@pytest.mark.parametrize(
    "template", ["hooves -> ({})", "not ({})", "exactly(1, hooves, {})", "stripes <-> ({})"]
)
def test_deeply_nested_formulas_are_decided(run_checks, template):
    formula = "cat"
    for _ in range(120):
        formula = template.format(formula)
    checks = run_checks(
        f"{PETS}rule horse or ({formula})\nrule hooves or ({formula}) @ 0.9\nprove p({formula}) <= 1"
    )
    assert "undecided" not in get_unpassed_statuses(checks).values()


def test_bundled_rule_files_pass():
    paths = list(get_bundled_path("rules").glob("*.rules"))
    assert paths
    for path in paths:
        assert [check.title for check in verify(read_rules(path)).checks if not check.ok] == [], path


def test_generated_rule_file_passes():
    assert verify(parse_rules(generate_rules(classes=60, rules=500, traits=40))).ok


def test_road_r_redundant_rules_match_direct_z3_queries(data_directory):
    lines = (data_directory / "road-r" / "requirements.cnf").read_text().splitlines()
    clauses = [[int(word) for word in line.split()[:-1]] for line in lines if line[:1] not in "cp"]
    solver, selectors = z3.Solver(), z3.BoolVector("selector", len(clauses))
    for selector, clause in zip(selectors, clauses, strict=True):
        solver.add(selector == z3.Or([z3.Bool(f"x{abs(literal)}") == (literal > 0) for literal in clause]))
    implied = [
        solver.check(*selectors[:index], ~selectors[index], *selectors[index + 1 :]) == z3.unsat
        for index in range(len(selectors))
    ]

    rules = parse_rules(published_rules.import_road_r_rules(data_directory))
    redundant_lines = {
        line for check in verify(rules).checks if check.kind == "redundant" for line in check.lines
    }
    assert [rule.origin.line in redundant_lines for rule in rules.rules] == implied
