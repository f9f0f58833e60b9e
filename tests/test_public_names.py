"""Every name, import path, keyword argument, flag and record field that the 0.1.0 docs show.

The lists are literal so that a rename fails here. Remove an entry only with an upgrade step in CHANGELOG.md.
"""

import csv
import inspect
import io
import json
import pkgutil
import re
import shutil
import tomllib
from operator import attrgetter
from pathlib import Path
from typing import get_args

import click
import pyro
import pytest

import hybrid
from benchmarks.synthetic_video import MovingObject, render_frames, save_frames
from hybrid.cli import main
from hybrid.language import RuleError
from hybrid.language.evidence import read_cases
from hybrid.reviewing.app import create_app
from hybrid.reviewing.session import ReviewSession
from hybrid.verdict import ReasonCode, Status
from hybrid.watching import Event

ROOT = Path(__file__).parents[1]

IMPORT_PATHS = """
    hybrid.Anadromic hybrid.HybridError hybrid.Model hybrid.Program hybrid.RuleLayer hybrid.Run hybrid.Verdict
    hybrid.audit hybrid.evaluate hybrid.explain hybrid.fit hybrid.load hybrid.parse_rules hybrid.read_rules
    hybrid.reason hybrid.review hybrid.verify hybrid.watch hybrid.write_report
    hybrid.batch.run.Run hybrid.watching.Event
    hybrid.language.RuleError hybrid.language.Rules hybrid.language.parse_rules hybrid.language.parse_sources
    hybrid.language.portable_sources hybrid.language.read_rules hybrid.language.show hybrid.language.unparse
    hybrid.language.evidence.read_cases hybrid.language.importing.import_rules
    hybrid.errors.UsageError hybrid.reasoning.distribution.TooEntangled hybrid.evaluation.intervals.Share
"""

# The parameters of each callable. Those before `*` can also be passed by position, in this order.
PARAMETERS = {
    "hybrid.Anadromic": "params lr drag",
    "hybrid.Anadromic.best": "smallest largest",
    "hybrid.Anadromic.reverse": "self",
    "hybrid.Anadromic.step": "self closure",
    "hybrid.Anadromic.tune": "self closure",
    "hybrid.Anadromic.zero_grad": "self",
    "hybrid.Model.classify": "self inputs * given",
    "hybrid.Program": "rules",
    "hybrid.Program.__call__": "self * contexts trust",
    "hybrid.Program.believe": "self evidence formulas",
    "hybrid.Program.clashes": "self evidence",
    "hybrid.Program.effects": "self evidence answers",
    "hybrid.Program.log_posterior": "self log_class log_trait contexts",
    "hybrid.Program.observe": "self log_class log_trait contexts",
    "hybrid.Program.trait_given_class": "self contexts",
    "hybrid.RuleLayer": "rules * contexts",
    "hybrid.RuleLayer.forward": "self readings",
    "hybrid.RuleLayer.most_probable": "self readings",
    "hybrid.RuleLayer.semantic_loss": "self readings",
    "hybrid.RuleLayer.to": "self",
    "hybrid.Run": "model paths * given",
    "hybrid.Run.__iter__": "self",
    "hybrid.Run.save": "self output",
    "hybrid.Verdict.record": "self",
    "hybrid.audit": "photos model * rules",
    "hybrid.evaluate": "photos model * strangers",
    "hybrid.evaluation.intervals.Share": "count of share low high",
    "hybrid.explain": "model photo * given",
    "hybrid.fit": "rules photos output * strangers risk",
    "hybrid.language.parse_sources": "sources",
    "hybrid.language.portable_sources": "rules",
    "hybrid.language.unparse": "rules",
    "hybrid.reason": "rules evidence",
    "hybrid.review": "results model",
    "hybrid.verify": "rules * model timeout smtlib",
    "hybrid.watch": "source * live",
    "hybrid.write_report": "model verdicts path",
}

COMMAND_FLAGS = {
    "audit": "--backbone --device --format --model --rules --top",
    "classify": "--backbone --contexts --detections --device --fixed-camera --format --given "
    "--min-confidence --model --output -o --ray --report --rules",
    "evaluate": "--backbone --device --format --given --model --plot --rules --strangers",
    "explain": "--backbone --format --frames --given --maps --model --rules",
    "fit": "--backbone --fixed-camera --output -o --risk --strangers",
    "import": "--from --names --numbers --output --soft",
    "init": "-o",
    "reason": "--evidence --format --given",
    "review": "--backbone --corrections --fixed-camera --model --no-browser --photos --port --rules",
    "verify": "--format --model --smtlib --timeout",
    "watch": "--backbone --events --every-frame --format --given --model --pictures --rules",
}
FLAG_CHOICES = {
    ("audit", "--format"): "json",
    ("classify", "--format"): "table jsonl csv megadetector",
    ("evaluate", "--format"): "json",
    ("explain", "--format"): "table jsonl",
    ("import", "--from"): "dimacs",
    ("import", "--numbers"): "percent values",
    ("reason", "--format"): "jsonl csv",
    ("verify", "--format"): "table json junit",
    ("watch", "--format"): "table jsonl",
}

PROJECT_FILES = """
    examples/digit_sum.py examples/photos/cat.jpg hybrid/language/grammar.lark
    rules/mammals.rules rules/signs.rules rules/trailcam.rules
"""
BENCHMARK_ARGUMENTS = {
    "damage": "",
    "descriptions": "",
    "explaining": "cost hooves",
    "novelty": "--pictures",
    "optimisers": "steps speed",
    "parsing": "",
    "perception": "speed memory quality --no-bf16 --once",
    "reasoning": "",
    "review": "",
    "trailcam": "--rehearse",
    "verification": "",
    "watching": "reflex live speed trap bursts --sample",
}
MODEL_FILES = """
    model.json rules README.md heads.safetensors trust.safetensors regions.safetensors readings.safetensors
    trials.safetensors photos.safetensors
"""

VERDICT_FIELDS = """
    input status answer probability reasons top traits because novelty conflict condition suggestion given box
    taken p
"""
CSV_COLUMNS = """
    input status answer probability codes reasons best best_probability because novelty conflict suggestion
    given box taken
"""
REASON_CODES = """
    outside_known_region ambiguous rule_conflict guard ill_conditioned no_photos numerical nothing_detected
    unreadable
"""
EXPLANATION_FIELDS = {
    "subject": "",
    "steps": "prior look traits given",
    "seen": "value seen given effect",
    "influences": "statement kind without",
    "rival": "name probability prior look traits telling",
    "excluded": "name facts rules",
    "nearest": "name share novelty",
    "change": "facts status answer probability",
    "question": "name outcomes settles",
    "heat": "",
    "close_up": "",
}
FRAME_FIELDS = "input frame time motion boxes tracks looming new_scene status answer"
EVENT_FIELDS = """
    track first_frame last_frame best_frame first_time last_time best_time first_input last_input input box
    looming looks status answer picture
"""
OUTCOMES = "right partial wrong abstained unjudged"
CHECK_FIELDS = """
    name kind message file status lines example statement blame included because posterior alike
"""
CHECK_KINDS = "consistent reachable answerable prove possible test distinguishable redundant vacuous"

ZOO_RULES = """
classes animal { equid { horse, zebra }, cat }
trait hooves, stripes
context region in {africa, europe}
rule hoofed: hooves <-> equid
rule zebra -> stripes @ 0.9
"""


def assert_contains(container, names):
    assert not set(names.split()) - set(container)


def assert_has_attributes(value, names):
    attrgetter(*names.split())(value)


def get_options(command_name):
    command = main.get_command(click.Context(main), command_name)
    return {flag: option for option in command.params for flag in option.opts + option.secondary_opts}


def read_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


@pytest.mark.parametrize("path", IMPORT_PATHS.split())
def test_import_path_resolves(path):
    assert callable(pkgutil.resolve_name(path))


@pytest.mark.parametrize("name", sorted(set(hybrid.__all__) - {"HybridError"}))
def test_signature_resolves_without_type_checking_imports(name):
    assert inspect.signature(getattr(hybrid, name)).parameters


@pytest.mark.parametrize(("path", "names"), PARAMETERS.items())
def test_callable_accepts_parameters(path, names):
    positional, _, keywords = names.partition("*")
    signature = inspect.signature(pkgutil.resolve_name(path))
    bound = signature.bind_partial(*positional.split(), **{name: name for name in keywords.split()})
    assert bound.arguments == {name: name for name in names.replace("*", "").split()}


@pytest.mark.parametrize(("command_name", "flags"), COMMAND_FLAGS.items())
def test_command_accepts_flags(command_name, flags):
    assert_contains(get_options(command_name), flags)


@pytest.mark.parametrize(("command_name", "flag"), FLAG_CHOICES)
def test_flag_accepts_choices(command_name, flag):
    assert_contains(get_options(command_name)[flag].type.choices, FLAG_CHOICES[command_name, flag])


def test_project_files_and_extras_exist():
    assert [path for path in PROJECT_FILES.split() if not (ROOT / path).is_file()] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert_contains(project["optional-dependencies"], "ray video benchmarks dev")


@pytest.mark.parametrize(("name", "arguments"), BENCHMARK_ARGUMENTS.items())
def test_benchmark_defines_arguments(name, arguments):
    """Reads the source, since importing it would need the `benchmarks` extra."""
    source = (ROOT / "benchmarks" / f"{name}.py").read_text("utf-8")
    assert_contains(re.findall(r'(?:def |["/])([\w-]+)(?=["(/])', source), arguments)


def test_cache_variable_sets_the_cache_directory(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    model.verify_rules()
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_released_model_attributes_and_files_exist(model, tmp_path):
    assert model.assurance.risk == 0.05
    assert model.learned.findings["conditioning"]
    model.save(tmp_path)
    assert_contains([path.name for path in tmp_path.iterdir()], MODEL_FILES)
    assert "format" in json.loads((tmp_path / "model.json").read_bytes())


def test_released_rules_and_diagnostic_attributes_exist():
    rules = hybrid.parse_rules(ZOO_RULES)
    assert_has_attributes(rules, "taxonomy.leaves traits trait_values")
    assert_has_attributes(rules.rules[0], "name formula")
    with pytest.raises(RuleError) as raised:
        hybrid.parse_rules("rule undeclared")
    assert_has_attributes(raised.value.problems[0], "code line column hint")


def test_released_program_sites_and_result_attributes_exist():
    rules = hybrid.parse_rules(ZOO_RULES)
    program = hybrid.Program(rules)
    assert_contains(
        pyro.poutine.trace(program).get_trace().nodes, "class hooves class.reading hooves.reading"
    )
    assert len(program.statements) == 2
    evidence = read_cases(rules, [{"horse": True, "hooves": False}])
    assert_has_attributes(program.believe(evidence), "conflict leaves traits formulas")
    assert_has_attributes(program.clashes(evidence)[0], "facts rules")
    assert hybrid.RuleLayer(rules).names == ["class.horse", "class.zebra", "class.cat", "hooves", "stripes"]


def test_released_statuses_and_reason_codes_exist():
    assert_contains(get_args(Status.__value__), "known partial unknown error")
    assert_contains(get_args(ReasonCode.__value__), REASON_CODES)


def test_released_verdict_fields_exist(model, cat_path):
    [verdict] = model.classify(cat_path)
    assert_has_attributes(verdict, VERDICT_FIELDS)
    verdict.suggestion, verdict.given, verdict.box, verdict.taken, verdict.p = "", {}, [], "", {}
    record = verdict.record()
    assert_contains(record, VERDICT_FIELDS)
    assert_contains(record["traits"]["hooves"], "seen p")
    assert_contains(record["because"][0], "rule file line text effect")
    assert_contains(hybrid.reason(model.rules).record()["reasons"][0], "code message value limit")


def test_released_csv_columns_and_resume_directory_exist(model, cat_path, tmp_path):
    hybrid.Run(model, cat_path).save(tmp_path / "card.csv")
    [row] = read_csv_rows((tmp_path / "card.csv").read_text("utf-8"))
    assert list(row)[:16] == [*CSV_COLUMNS.split(), "p(hooves)"]
    assert (tmp_path / "card.csv.resume").is_dir()


def test_released_megadetector_fields_exist(model, example_directory, tmp_path):
    (tmp_path / "card").mkdir()
    shutil.copy(example_directory / "rocket.jpg", tmp_path / "card")
    (tmp_path / "card" / "unreadable.jpg").touch()
    hybrid.Run(model, tmp_path / "card").save(tmp_path / "card.json")
    rocket, unreadable = json.loads((tmp_path / "card.json").read_bytes())["images"]
    assert_contains(rocket["detections"][0], "classifications reasons")
    assert "failure" in unreadable


def test_released_explanation_fields_exist(model, cat_path):
    """The fact rules out the class of the image, which fills the fields that are otherwise empty."""
    explanations = [hybrid.explain(model, cat_path, given=given) for given in ({}, {"hooves": True})]
    assert_has_attributes(explanations[0], " ".join(["verdict", *EXPLANATION_FIELDS]))
    records = [explanation.record()["explanation"] for explanation in explanations]
    for field, names in EXPLANATION_FIELDS.items():
        value = records[0][field] or records[1][field]
        assert value, field
        if names:
            assert_contains(value if isinstance(value, dict) else value[0], names)


def test_released_evaluation_fields_exist(model, example_directory, tmp_path):
    (tmp_path / "strangers").mkdir()
    shutil.copy(example_directory / "rocket.jpg", tmp_path / "strangers")
    shutil.copy(example_directory / "cat.jpg", tmp_path)
    (tmp_path / "labels.csv").write_text("file,label,date,group\ncat.jpg,dog,2024-05-17,a\n")
    evaluation = hybrid.evaluate(tmp_path / "labels.csv", model, strangers=tmp_path / "strangers")
    assert_has_attributes(evaluation.outcomes["right"], "count of share low high")
    assert_has_attributes(evaluation.cases[0], "label answer outcome")
    assert callable(evaluation.plot)
    record = evaluation.record()
    assert_contains(record, "error_rate name_error_rate strangers classes calibration unreadable mistakes")
    for outcomes in evaluation.outcomes, record, record["strangers"], record["classes"]["dog"]:
        assert_contains(outcomes, OUTCOMES)


def test_released_verification_fields_exist(run_cli, tmp_path):
    (tmp_path / "included.rules").write_text("rule seal -> hooves\n")
    (tmp_path / "zoo.rules").write_text(
        'include "included.rules"\n'
        "classes animal { horse, cat, lion, seal }\ntrait hooves, mane\n"
        "rule hooves <-> horse\nrule cat -> not hooves\nrule horse -> mane @ 0.9\n"
        "prove answer(cat) -> p(mane) > 0.5\nprove cat and hooves -> mane\npossible horse\n"
        "test given hooves expect answer(horse)\n"
    )
    report = hybrid.verify(tmp_path / "zoo.rules", model=None, timeout=10, smtlib=None)
    assert_has_attributes(report, "ok checks soft_rules record")
    record = json.loads(run_cli("verify", tmp_path / "zoo.rules", "--format", "json").stdout)
    assert_contains(record, "ok checks soft_rules")
    assert_contains([field for check in record["checks"] for field in check], CHECK_FIELDS)
    assert_contains([check["kind"] for check in record["checks"]], CHECK_KINDS)
    assert_contains([check["status"] for check in record["checks"]], "passed failed warning")
    assert report.checks[0].mark_undecided("timeout").record()["status"] == "undecided"
    statement = next(check["statement"] for check in record["checks"] if "statement" in check)
    assert_contains(statement, "name file line text")
    assert_contains(record["soft_rules"][0], "name file line text weight effective contexts")


def test_model_adds_the_known_regions_check(model):
    rules = hybrid.parse_rules(hybrid.language.unparse(model.rules))
    assert "known regions" in [check.name for check in hybrid.verify(rules, model=model).checks]


def test_released_watch_fields_exist(model, run_cli, background_image, cat_path, tmp_path):
    frames = render_frames(background_image, 8, [MovingObject(cat_path, range(5, 7), end=(0.22, 0.55, 0.3))])
    directory, events_path = save_frames(frames, tmp_path / "frames"), tmp_path / "events.jsonl"
    options = "--format", "jsonl", "--events", events_path, "--pictures", tmp_path / "best"
    records = run_cli("watch", directory, *options).stdout.splitlines()
    assert_contains(json.loads(records[5]), FRAME_FIELDS)
    assert_contains(json.loads(events_path.read_text("utf-8")), EVENT_FIELDS)
    results = list(hybrid.watch(directory, model))
    assert_has_attributes(results[0], "looming boxes")
    [event] = [result for result in results if isinstance(result, Event)]
    assert_has_attributes(event, "first.time verdict track picture")


def test_released_corrections_and_download_columns_exist(model, cat_path, tmp_path):
    image_path = shutil.copy(cat_path, tmp_path)
    hybrid.Run(model, image_path).save(tmp_path / "results.jsonl")
    (tmp_path / "results-corrections.csv").write_text("file,label,decision,predicted\ncat.jpg,lion,,cat\n")
    client = create_app(ReviewSession(tmp_path / "results.jsonl", model), "token").test_client()
    [row] = read_csv_rows(client.get("/token/labels.csv").text)
    assert_contains(row, "label checked status answer probability")
    assert (row["label"], row["checked"], row["answer"]) == ("lion", "yes", "cat")


def test_released_evidence_and_contexts_columns_exist(model, run_cli, cat_path, tmp_path):
    (tmp_path / "zoo.rules").write_text(ZOO_RULES)
    (tmp_path / "evidence.csv").write_text("id,class.horse,hooves\nfirst,0.9,yes\n")
    options = "--evidence", tmp_path / "evidence.csv", "--format", "jsonl"
    assert json.loads(run_cli("reason", tmp_path / "zoo.rules", *options).stdout)["input"] == "first"
    (tmp_path / "contexts.csv").write_text(f"file,region\n{cat_path},europe\n", encoding="utf-8")
    [verdict] = hybrid.Run(model, cat_path, contexts=tmp_path / "contexts.csv")
    assert verdict.given == {"region": "europe"}
