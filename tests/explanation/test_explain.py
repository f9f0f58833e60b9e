"""Each claim of an explanation is checked by applying the stated intervention to the model."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import logit

import hybrid
from hybrid.explanation import explain
from hybrid.explanation.activation_maps import ActivationMapper
from hybrid.explanation.counterfactuals import merge_facts
from hybrid.language import parse_rules
from hybrid.pipeline.model import Model
from hybrid.reporting.explanation_text import build_sections


@pytest.fixture(scope="module")
def model():
    return hybrid.load()


@pytest.fixture(scope="module")
def explanation(model, cat_path):
    return explain(model, cat_path)


def predict_verdict(model, image, given=None):
    return model.predict_from_features(
        list(model.extract_features(image, cache=True)), given, full_precision=True
    )[0]


def rewrite_rules(model, edit_lines):
    """Return `model` with `edit_lines` applied to its rules, minus claims and tests, which may then fail."""
    [text] = model.rules.sources.values()
    rules = parse_rules("\n".join(edit_lines(text.splitlines())))
    return Model(model.learned, replace(rules, claims=(), tests=()), model.backbone, model.calibration)


def remove_statement(model, citation):
    rules = model.rules
    remaining = {
        kind: tuple(statement for statement in getattr(rules, kind) if statement.origin.line != citation.line)
        for kind in ("rules", "priors")
    }
    return Model(
        model.learned, replace(rules, **remaining, claims=(), tests=()), model.backbone, model.calibration
    )


def test_verdict_matches_classify(model, cat_path, explanation):
    [classified] = model.classify(cat_path)
    assert (
        (explanation.verdict.answer, explanation.subject)
        == (classified.answer, classified.answer)
        == ("cat", "cat")
    )
    assert (
        explanation.verdict.probability
        == pytest.approx(classified.probability, abs=1e-5)
        == explanation.steps.given
    )
    assert {citation.line for citation in classified.because} <= {
        influence.statement.line for influence in explanation.influences
    }


def test_removing_a_cited_statement_has_the_stated_effect(model, cat_path, explanation):
    rule, prior = (
        next(influence for influence in explanation.influences if influence.kind == kind)
        for kind in ("rule", "prior")
    )
    lines = next(iter(model.rules.sources.values())).splitlines()
    for influence in (rule, prior):
        assert lines[influence.statement.line - 1].startswith(influence.kind)
        ablated_probability = predict_verdict(remove_statement(model, influence.statement), cat_path).p["cat"]
        assert ablated_probability == pytest.approx(influence.without)
        assert logit(explanation.verdict.probability) - logit(ablated_probability) == pytest.approx(
            influence.statement.effect
        )


def test_uniform_trait_evidence_has_reported_effect(model, cat_path, explanation):
    for contribution in explanation.seen[:3]:
        values = model.rules.traits[contribution.trait]
        uniform_facts = (
            {contribution.trait: 0.5}
            if isinstance(contribution.value, bool)
            else {f"{contribution.trait}.{v}": 1 for v in values}
        )
        ablated_probability = predict_verdict(model, cat_path, uniform_facts).p["cat"]
        assert logit(explanation.verdict.probability) - logit(ablated_probability) == pytest.approx(
            contribution.effect
        )


def test_runner_up_terms_sum_to_log_odds(model, explanation):
    runner_up, posterior = explanation.rival, explanation.verdict.p
    prior = hybrid.reason(model.rules).p
    assert runner_up.name == list(explanation.verdict.top)[1]
    assert runner_up.prior + runner_up.look + runner_up.traits == pytest.approx(
        math.log(posterior["cat"] / posterior[runner_up.name])
    )
    assert runner_up.prior == pytest.approx(math.log(prior["cat"] / prior[runner_up.name]))
    assert explanation.steps.prior == pytest.approx(prior["cat"])


@pytest.mark.parametrize(
    "given", [{}, {"Hooves": "yes"}, {"size.small": 0.9, "region": "europe"}, {"cat": 0.001}]
)
def test_counterfactual_facts_change_verdict(model, cat_path, given):
    explanation = explain(model, cat_path, given)
    changed_verdict = predict_verdict(model, cat_path, merge_facts(given, explanation.change.facts))
    assert changed_verdict.answer != explanation.verdict.answer
    assert (changed_verdict.status, changed_verdict.answer) == (
        explanation.change.status,
        explanation.change.answer,
    )
    assert changed_verdict.probability == pytest.approx(explanation.change.probability)


def test_counterfactual_uses_lowest_sufficient_probability(model, cat_path):
    guarded = rewrite_rules(model, lambda lines: [*lines, "guard answer(cat) -> seen(quills) < 0.85"])
    guard_only_rules = replace(guarded.rules, rules=(), guards=guarded.rules.guards[-1:])
    change = explain(
        Model(model.learned, guard_only_rules, model.backbone, model.calibration), cat_path
    ).change
    assert change.facts == {"quills": "0.9"}


def test_counterfactual_uses_two_facts_when_one_is_insufficient(model, cat_path):
    lines = ["rule quills and trunk -> not cat"]
    rules = rewrite_rules(model, lambda original_lines: [*original_lines, *lines]).rules
    single_rule_model = Model(
        model.learned, replace(rules, rules=rules.rules[-1:], guards=()), model.backbone, model.calibration
    )
    assert explain(single_rule_model, cat_path).change.facts == {"quills": "true", "trunk": "true"}


def test_exclusion_core_is_unsatisfiable_and_minimal(model, cat_path):
    chained = rewrite_rules(
        model, lambda lines: [*lines, "trait barks, wags", "rule barks -> wags", "rule wags -> dog"]
    )
    explanation = explain(chained, cat_path, {"barks": True, "region": "europe"})
    [core] = [exclusion for exclusion in explanation.excluded if exclusion.name == "cat"]
    assert (core.facts, [rule.text for rule in core.rules]) == (
        ("barks",),
        ["barks -> wags", "wags -> dog"],
    )
    assert explanation.verdict.p["cat"] == 0
    for rule in core.rules:
        assert predict_verdict(remove_statement(chained, rule), cat_path, {"barks": True}).answer == "cat"


def test_horse_given_no_hooves_reports_rule_conflict(model, data_directory):
    horses = sorted((data_directory / "photos" / "known" / "fit" / "horse").iterdir())[:6]
    predicted_horses = [verdict.input for verdict in model.classify(horses) if verdict.answer == "horse"]
    assert predicted_horses
    for horse in predicted_horses:
        explanation = explain(model, horse, {"hooves": False})
        assert explanation.verdict.status == "unknown"
        assert "rule_conflict" in [reason.code for reason in explanation.verdict.reasons]
        assert (explanation.subject, explanation.excluded[0].name, explanation.question.name) == (
            "horse",
            "horse",
            "hooves",
        )


@pytest.mark.parametrize(("file_name", "given"), [("cat.jpg", {"hooves": True}), ("coffee.jpg", {})])
def test_question_outcomes_match_predictions(model, example_directory, file_name, given):
    explanation = explain(model, example_directory / file_name, given)
    assert explanation.verdict.status != "known"
    assert len(explanation.nearest) == 3
    for outcome in explanation.question.outcomes:
        assert (
            predict_verdict(model, example_directory / file_name, merge_facts(given, outcome.facts)).answer
            == outcome.answer
        )
    new_answers = {outcome.answer for outcome in explanation.question.outcomes} - {
        None,
        explanation.verdict.answer,
    }
    assert explanation.question.settles == bool(new_answers)


def test_activation_map_mean_equals_head_log_odds(model, cat_path, explanation):
    [image_features], heads, label_schema = (
        model.extract_features(cat_path),
        model.classifier.heads,
        model.learned.label_schema,
    )
    outputs = heads.compute_outputs(torch.from_numpy(image_features.features[None]).double())
    logits, class_index = outputs.logit[0].numpy(), label_schema.classes.index("cat")
    assert explanation.heat["cat"].mean() == pytest.approx(
        logits[class_index] - np.delete(logits, class_index).mean(), abs=1e-3
    )
    blocks = outputs.trait[0].split([len(values) for values in label_schema.traits.values()])
    absent, present = dict(zip(label_schema.traits, blocks, strict=True))["whiskers"].tolist()
    assert explanation.heat["whiskers"].mean() == pytest.approx(present - absent, abs=1e-3)


@pytest.mark.parametrize("side", [0, 1])
def test_activation_map_is_higher_on_object_half(model, example_directory, side):
    composite = Image.new("RGB", (600, 300))
    composite.paste(Image.open(example_directory / "cat.jpg").resize((300, 300)), (300 * side, 0))
    composite.paste(Image.open(example_directory / "coffee.jpg").resize((300, 300)), (300 * (1 - side), 0))
    activation_map = ActivationMapper(model).compute_maps(
        model.backbone.compute_feature_map(composite), ["cat"]
    )["cat"]
    half_means = activation_map[:, :3].mean(), activation_map[:, -3:].mean()
    assert half_means[side] > half_means[1 - side] + 3


def test_fixed_camera_explanation_matches_classify(model, example_directory, tmp_path):
    scene, cat_image = (Image.open(example_directory / name) for name in ("rocket.jpg", "cat.jpg"))
    for index in range(4):
        scene.save(tmp_path / f"empty{index}.jpg", quality=90 - index)
    scene.paste(cat_image.resize((150, 100)), (30, 40))
    scene.save(tmp_path / "visit.jpg")
    verdict = model.classify(tmp_path, fixed_camera=True)[-1]
    explanation = explain(model, tmp_path / "visit.jpg", frames=tmp_path)
    assert explanation.verdict.box == verdict.box is not None
    assert explanation.verdict.top == pytest.approx(verdict.top, abs=1e-5)


def test_command_prints_exclusion_citation_and_question(run_cli, cat_path):
    text = " ".join(run_cli("explain", cat_path, "--given", "hooves").stdout.split())
    assert "It cannot be cat" in text
    assert "hoofed: hooves -> ungulate" in text
    assert "mammals.rules:" in text
    assert "Does it have hooves? With --given hooves=false: cat" in text


def test_record_includes_posteriors_and_activation_maps(run_cli, cat_path, explanation):
    record = json.loads(run_cli("explain", cat_path, "--format", "jsonl").stdout)
    assert record["p"] == pytest.approx(explanation.verdict.p)
    assert record["condition"] > 0
    assert np.array(record["explanation"]["heat"]["hooves"]) == pytest.approx(
        explanation.heat["hooves"], abs=1e-3
    )


def test_maps_option_does_not_overwrite_user_image(run_cli, cat_path, tmp_path):
    maps_path, user_path = tmp_path / "maps.png", tmp_path / "own.png"
    Image.open(cat_path).save(user_path)
    original_bytes = user_path.read_bytes()
    assert [
        run_cli("explain", cat_path, "--maps", path).exit_code for path in (maps_path, maps_path, user_path)
    ] == [0, 0, 2]
    assert Image.open(maps_path).width > 1000
    assert user_path.read_bytes() == original_bytes


def test_errors_identify_missing_file_and_misspelled_trait(run_cli, cat_path, tmp_path):
    missing, misspelled = (
        run_cli("explain", tmp_path / "gone.jpg"),
        run_cli("explain", cat_path, "--given", "hoves"),
    )
    assert (missing.exit_code, misspelled.exit_code) == (1, 2)
    assert "No such file" in missing.stdout
    assert "did you mean hooves" in misspelled.stderr


def test_explanation_omits_traits_when_rules_declare_none(model, cat_path):
    traitless_model = model.with_rules(parse_rules("classes thing { cat, dog, wolf, ... }"))
    sections = build_sections(explain(traitless_model, cat_path), traitless_model.rules)
    text = " ".join(line.text for lines in sections.values() for line in lines)
    assert "The overall look takes that to" in text
    assert "trait" not in text
