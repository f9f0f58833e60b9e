import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid.errors import UsageError
from hybrid.io.tables import unescape_cell
from hybrid.language import parse_rules
from hybrid.reporting.records import write_verdicts
from hybrid.verdict import Citation, Reason, Verdict

RULES = parse_rules(
    "classes mammal { ungulate {horse, ...}, cat }\ntrait hooves\ntrait size in {small, large}"
)
CAMEL = Verdict(
    "camel.jpg",
    "partial",
    "ungulate",
    0.96,
    [Reason("outside_known_region", "unlike any horse seen in fitting", 0.998, 0.97)],
    {"other_ungulate": 0.71, "horse": 0.25},
    {"hooves": {"seen": 0.93, "p": 0.97}},
    [Citation("hoofed", "mammals.rules", 12, "hooves -> ungulate")],
)
VERDICTS = [
    Verdict.from_read_error("gone.jpg", "no such file"),
    CAMEL,
    Verdict("猫.jpg", "known", "cat", 0.99999),
]


def format_verdicts(verdicts, output_format):
    write_verdicts(verdicts, output_format, stream := io.StringIO(), RULES)
    return stream.getvalue()


def format_and_parse_csv(verdicts):
    return list(csv.DictReader(io.StringIO(format_verdicts(verdicts, "csv"), newline="")))


def test_table_has_aligned_rows_notes_and_totals():
    assert format_verdicts(VERDICTS, "table").splitlines() == [
        "input      answer         probability",
        "gone.jpg   unreadable",
        "    why      no such file",
        "camel.jpg  some ungulate        96.0%",
        "    why      unlike any horse seen in fitting",
        "    closest  other_ungulate 71.0%, horse 25.0%",
        "    rules    hooves -> ungulate  (hoofed)",
        "猫.jpg     cat                 >99.9%",
        "",
        "3 in all: 1 named, 1 placed in a group, 1 unreadable",
    ]


def test_json_lines_match_verdict_records():
    assert list(map(json.loads, format_verdicts(VERDICTS, "jsonl").splitlines())) == [
        verdict.record() for verdict in VERDICTS
    ]


def test_csv_columns_do_not_depend_on_the_first_row_being_readable():
    missing, camel, _ = format_and_parse_csv(VERDICTS)
    assert (missing["codes"], missing["p(hooves)"]) == ("unreadable", "")
    assert {name: cell for name, cell in camel.items() if cell} == {
        "input": "camel.jpg",
        "status": "partial",
        "answer": "ungulate",
        "probability": "0.96",
        "codes": "outside_known_region",
        "reasons": "unlike any horse seen in fitting",
        "best": "other_ungulate",
        "best_probability": "0.71",
        "because": "hoofed",
        "p(hooves)": "0.97",
    }
    assert format_verdicts([], "csv") == format_verdicts(VERDICTS, "csv").splitlines(keepends=True)[0]


def test_csv_keeps_every_posterior_unrounded():
    [row] = format_and_parse_csv([Verdict("1", "known", p={"cat": 1 / 3, "size.small": 1e-300})])
    assert (float(row["p(cat)"]), float(row["p(size.small)"])) == (1 / 3, 1e-300)


@given(st.text(st.sampled_from("=+-@'\t\r\n\", a猫"), min_size=1))
def test_csv_escapes_formulas_and_round_trips_names(name):
    [row] = format_and_parse_csv([Verdict(name, "unknown")])
    assert unescape_cell(row["input"]) == name
    assert not row["input"].lstrip().startswith(tuple("=+-@"))


@pytest.mark.parametrize("output_format", ["table", "jsonl", "csv"])
def test_rows_are_streamed(output_format):
    stream = io.StringIO()

    def generate_verdicts():
        yield from [CAMEL] * 100
        assert stream.getvalue().count("camel.jpg") == 100

    write_verdicts(generate_verdicts(), output_format, stream, RULES)
    assert stream.getvalue().count("camel.jpg") == 100


def test_unknown_format_raises_usage_error():
    with pytest.raises(UsageError, match="choose from table"):
        format_verdicts([], "xml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_csv_file_has_one_byte_order_mark_even_if_appended_to(tmp_path, encoding):
    for _ in range(2):
        with (tmp_path / "out.csv").open("a", encoding=encoding, newline="") as file:
            write_verdicts(VERDICTS, "csv", file, RULES)
    assert (tmp_path / "out.csv").read_text(encoding="utf-8") == "\ufeff" + 2 * format_verdicts(
        VERDICTS, "csv"
    )
