"""The rule files that ship with the package."""

import csv
import re

import pytest

import hybrid
from hybrid.io.paths import get_bundled_path

MAMMALS_PATH = get_bundled_path("rules", "mammals.rules")


@pytest.mark.parametrize("name", ["mammals.rules", "signs.rules"])
def test_bundled_rules_verify_without_warnings(name):
    checks = hybrid.verify(hybrid.read_rules(get_bundled_path("rules", name))).record()["checks"]
    assert {check["status"] for check in checks} == {"passed"}
    assert {"prove", "possible", "test"} <= {check["kind"] for check in checks}


def test_mammals_taxonomy_has_known_classes_and_no_ood_class(data_directory):
    taxonomy = hybrid.read_rules(MAMMALS_PATH).taxonomy
    rows = list(csv.DictReader((data_directory / "photos" / "lineage.csv").read_text().splitlines()))
    known = {row["kind"]: row["lineage"] for row in rows if row["role"] == "known"}
    declared_leaves = set(taxonomy.leaves) - taxonomy.other_leaves
    assert {leaf: "/".join(taxonomy.lineage[leaf][:-1]) for leaf in declared_leaves} == known
    assert taxonomy.other_leaves == {f"other_{taxon_group}" for taxon_group in taxonomy.groups}
    assert {row["kind"] for row in rows} & set(re.findall(r"\w+", MAMMALS_PATH.read_text())) == set(known)


def test_hard_whiskers_rule_makes_seal_unreachable_with_two_line_core():
    lines = MAMMALS_PATH.read_text().replace("felid or rodent @ 0.9\n", "felid or rodent\n").splitlines()
    checks = hybrid.verify(hybrid.parse_rules("\n".join(lines))).record()["checks"]
    [seal] = [check for check in checks if (check["kind"], check["name"]) == ("reachable", "seal")]
    assert seal["status"] == "failed"
    core_lines = [lines[line - 1] for line in seal["lines"]]
    assert core_lines == ["rule whiskered: whiskers -> felid or rodent", "rule pinniped -> whiskers"]


def test_added_felid_inherits_taxon_group_rules():
    text = (
        MAMMALS_PATH.read_text().replace("felid { cat,", "felid { tiger, cat,")
        + "rule tiger -> stripes @ 0.95"
    )
    probabilities = hybrid.reason(hybrid.parse_rules(text), {"tiger": True}).p
    assert (probabilities["stripes"], probabilities["whiskers"], probabilities["hooves"]) == pytest.approx(
        (0.95, 0.95, 0)
    )
