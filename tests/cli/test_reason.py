import json

import pytest

RULES = """
classes animal { horse, zebra, cat }
trait hooves, stripes
context region in {africa, europe}
rule hoofed: hooves <-> horse or zebra
rule zebra -> stripes @ 0.9
rule region = europe -> not zebra
"""
PLAIN_TABLE = "id,hooves,class.zebra,region\na,true,0.5,\nb,0.25,,europe\n"


@pytest.fixture
def run_reason(run_cli, tmp_path):
    (tmp_path / "zoo.rules").write_text(RULES)

    def run_command(*arguments, table=None):
        if table is not None:
            (tmp_path / "scores.csv").write_bytes(table.encode())
            arguments += ("--evidence", tmp_path / "scores.csv")
        result = run_cli("reason", tmp_path / "zoo.rules", "--format", "jsonl", *arguments)
        result.records = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run_command


def test_given_facts_yield_exact_posterior(run_reason):
    [record] = run_reason("--given", "hooves", "--given", "stripes").records
    assert (record["p"]["zebra"], record["p"]["cat"]) == (pytest.approx(0.9 / 1.4, rel=1e-12), 0)


def test_unsatisfiable_evidence_yields_conflict_citing_rule(run_reason):
    result = run_reason("--given", "horse", "--given", "hooves=false")
    [record] = result.records
    assert (result.exit_code, record["status"], record["conflict"]) == (0, "unknown", 1)
    assert record["reasons"][0]["code"] == "rule_conflict"
    assert [citation["rule"] for citation in record["because"]] == ["hoofed"]


def test_each_table_row_yields_one_record(run_reason):
    first, second = run_reason(table=PLAIN_TABLE).records
    assert (first["input"], first["p"]["zebra"]) == ("a", pytest.approx(2 / 3))
    assert (second["input"], second["p"]["cat"]) == ("b", pytest.approx(0.75))


@pytest.mark.parametrize(
    "table",
    [
        "\ufeffID;Hooves;Class.Zebra;Region\r\na;TRUE;0,5;\r\n;;;\r\nb;0,25;;Europe\r\n",
        "Scores of May,,,\n\nid,hooves,class.zebra,region\na,yes,50%,NA\n\nb, .25 ,,europe\n",
        ",region,class.zebra,hooves,id\n0,,0.5,1.0,a\n1,europe,,0.25,b\n",
    ],
)
def test_spreadsheet_dialects_yield_same_records(run_reason, table):
    assert run_reason(table=table).records == run_reason(table=PLAIN_TABLE).records


def test_given_overrides_every_row(run_reason):
    assert [record["answer"] for record in run_reason("--given", "hooves=no", table=PLAIN_TABLE).records] == [
        "cat"
    ] * 2


def test_multiple_batches_keep_order_and_line_numbers(run_reason):
    table = "hooves\n" + "0\n1\n" * 1300
    records = run_reason(table=table).records
    assert [record["input"] for record in records] == [f"line {line}" for line in range(2, 2602)]
    assert [record["p"]["hooves"] for record in records] == [0, 1] * 1300


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "id,hoofs\na,1\n",
            "scores.csv:1: the rules have no class, trait or context 'hoofs'; did you mean hooves?",
        ),
        ("id,hooves\na,1\n\nb,1.5\n", "scores.csv:4: hooves is '1.5'"),
        (
            "id,class.horse\na,1.5\n",
            "scores.csv:2: the probabilities of class add up to 1.5, with class.horse",
        ),
        ("id,hooves,\na,1,0.7\n", "scores.csv:2: this row has 3 cells"),
    ],
)
def test_invalid_cell_error_names_line(run_reason, table, message):
    result = run_reason(table=table)
    assert result.exit_code == 1 and message in result.stderr


def test_records_before_invalid_row_are_written(run_reason):
    result = run_reason(table="id,hooves,stripes\na,1,1\nb,1,7\nc,9,1\n")
    assert [record["input"] for record in result.records] == ["a"]
    assert "scores.csv:3: stripes is '7'" in result.stderr


def test_unknown_fact_is_usage_error(run_reason):
    result = run_reason("--given", "hoofs")
    assert result.exit_code == 2 and "did you mean hooves?" in result.stderr


def test_table_format_prints_rows_before_invalid_row(run_reason, run_cli, tmp_path):
    run_reason(table="id,hooves\nfirst,true\nsecond,7\n")
    result = run_cli("reason", tmp_path / "zoo.rules", "--evidence", tmp_path / "scores.csv")
    assert result.exit_code == 1 and "first" in result.stdout and "second" in result.stderr
