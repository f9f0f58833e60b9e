import csv
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybrid
from hybrid.datasets.labels import OOD_LABEL, read_labels
from hybrid.datasets.starter_rules import generate_starter_rules

EXPECTED_NAMES = {
    "Sea Lion": "Sea_Lion",
    "sea-lion": "Sea_Lion",
    "4 legs": "_4_legs",
    "007": "_007",
    "class": "class_",
    "Not": "Not_",
    "Cooper's hawk": "Cooper_s_hawk",
    "élan (male)": "élan_male",
    "野猪": "野猪",
    "बिल्ली": "बिल्ली",
    "बल्ला": "बल्ला",
    "thing": "thing",
    "other thing 2": "other_thing_2",
    "some bird": "bird",
    "some thing": "thing",
    "None of these": OOD_LABEL,
}


def write_class_directories(root, names):
    for name in names:
        (root / name / "day 1").mkdir(parents=True)
        (root / name / "day 1" / "a.jpg").touch()
    return root


def write_label_table(root, labels):
    with (root / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [("File", "Species"), *((f"{index}.jpg", label) for index, label in enumerate(labels))]
        )
    return root / "labels.csv"


@pytest.mark.parametrize("write_source", [write_class_directories, write_label_table])
def test_generated_rules_match_every_label(tmp_path, write_source):
    source = write_source(tmp_path, EXPECTED_NAMES)
    rules = hybrid.parse_rules(generate_starter_rules(source))
    assert sorted(image.label for image in read_labels(source, rules)) == sorted(EXPECTED_NAMES.values())
    assert f"other_{rules.taxonomy.root}" in rules.taxonomy.other_leaves
    assert "bird" in rules.taxonomy.groups
    assert hybrid.verify(rules).ok


@settings(max_examples=60)
@given(st.lists(st.text("aB1 _-+é²#{猫", min_size=1, max_size=4).filter(str.strip), max_size=4))
def test_arbitrary_labels_give_matching_rules_or_error(tmp_path_factory, labels):
    source = write_label_table(tmp_path_factory.mktemp("labels"), ["cat", "dog", *labels])
    try:
        rules = hybrid.parse_rules(generate_starter_rules(source))
    except hybrid.HybridError as error:
        assert "spell it with letters and digits" in str(error)
    else:
        assert len(read_labels(source, rules)) == len(labels) + 2


def test_commented_examples_parse_and_verify(tmp_path):
    text = generate_starter_rules(write_class_directories(tmp_path, ["cat", "dog"]))
    rules = hybrid.parse_rules(re.sub(r"#   (?=trait|rule|prior)", "", text))
    assert (len(rules.rules), len(rules.priors)) == (2, 1)
    assert hybrid.verify(rules).ok


def test_init_does_not_overwrite_edited_file(run_cli, tmp_path):
    source, output = write_class_directories(tmp_path / "images", ["cat", "dog"]), tmp_path / "my.rules"
    assert run_cli("init", source, "-o", output).exit_code == 0
    assert output.read_text() == run_cli("init", source).stdout
    output.write_text("mine")
    result = run_cli("init", source, "-o", output)
    assert (result.exit_code, output.read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat"], "at least two classes, and these images have cat"),
        (["A+", "A-"], "'A-' differs from 'A+' only in its signs"),
        ([], "No such file"),
    ],
)
def test_unusable_labels_exit_with_error(run_cli, tmp_path, names, message):
    result = run_cli("init", write_class_directories(tmp_path / "images", names))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_import_does_not_load_torch():
    code = "import sys, hybrid.datasets.starter_rules; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_generated_rules_can_be_fitted(data_directory, tmp_path):
    for source, name in {"zebra": "Plains Zebra", "koala": "2 koalas", "dolphin": "海豚"}.items():
        (tmp_path / name).mkdir()
        for image in sorted((data_directory / "photos/known/fit" / source).iterdir())[:8]:
            shutil.copy(image, tmp_path / name)
    model = hybrid.fit(hybrid.parse_rules(generate_starter_rules(tmp_path)), tmp_path)
    assert {verdict.answer for verdict in model.classify(tmp_path / "海豚")} - {None} == {"海豚"}
