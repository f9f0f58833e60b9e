import gzip
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid.io.tables import MAX_LINE_LENGTH, TableError, escape_cell, parse_number, read_table, unescape_cell

KNOWN_COLUMNS = ("id", "long_neck", "date")


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, known_columns=KNOWN_COLUMNS):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        with read_table(tmp_path / "t.csv", known_columns) as table:
            return table, list(table)

    return write_and_read


@pytest.mark.parametrize("known_columns", [KNOWN_COLUMNS, ()])
@pytest.mark.parametrize(
    "text",
    [
        'id,long_neck,note\na,0.9,"x, y; z"\nb,no,\n',
        '\ufeffID , Long neck , Note\r\n a , 0.9 , "x, y; z"\r\nb,no,',
        'id;long_neck;note\ra;0.9;"x, y; z"\rb;no;\r',
        "id\tlong_neck\tnote\na\t0.9\tx, y; z\nb\tno\t\n",
        "sep=:\nid:long_neck:note\na:0.9:x, y; z\nb:no:\n",
        'Survey, May,\nDate,2016-05-01\n\nid,long_neck,note\na,0.9,"x, y; z"\nb,no,\n',
        ',traits,\nid,long_neck,note\na,0.9,"x, y; z"\nb,no,\n',
        'id,long_neck,note,,\n\na,0.9,"x, y; z",,\n   \n,,,,\nb,no,,,\n,,\n',
    ],
)
def test_csv_dialects_and_preambles_give_same_rows(read_content, text, known_columns):
    table, rows = read_content(text, known_columns)
    assert [table.require_column(name) for name in ("id", "long_neck", "note")] == [0, 1, 2]
    assert [cells for _, cells in rows] == [["a", "0.9", "x, y; z"], ["b", "no", ""]]


def test_rows_have_physical_line_numbers(read_content):
    table, rows = read_content('Title\nid,note\na,"two\nlines"\n\n' + "b,c\n" * 40)
    assert (table.header_line, [line for line, _ in rows]) == (2, [3, *range(6, 46)])


def test_single_column_keeps_decimal_commas(read_content):
    assert read_content("long_neck\n0,9\n")[1] == [(2, ["0,9"])]


def test_data_row_is_not_selected_as_header(read_content):
    for known_columns in (["class", "horse", "zebra"], ()):
        table, rows = read_content(",class\n0,horse\n1,zebra\n", known_columns)
        assert (table.header, len(rows)) == (("", "class"), 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n,,\n", "t.csv:1: the table is empty"),
        ("id,a, A\n", "t.csv:1: there are two columns named 'A'"),
        ("id,a\n1,2\n1,0,9\n", "t.csv:3: this row has 3 cells, and the header 2; quote"),
        ("id,a,b\n1,2\n", "t.csv:2: this row has 2 cells, and the header 3"),
        ('id,a\n1,"2\n3,4\n', "t.csv:2: .*quotation mark"),
        ("id,é\n".encode("cp1252"), "not UTF-8"),
        ("id,a\n".encode("utf-16"), "not UTF-8"),
        pytest.param("a" * (MAX_LINE_LENGTH + 1), "longer than the limit", id="long line"),
    ],
)
def test_malformed_table_error_names_cause(read_content, content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)


@pytest.mark.parametrize("member", ["xl/workbook.xml", "content.xml"], ids=["xlsx", "ods"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zipped_workbook_is_named_in_the_error(read_content, member, compression):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr(member, "<workbook/>")
    with pytest.raises(TableError, match=r"t\.csv: this is a workbook \(\.xlsx, \.ods.*export it as"):
        read_content(buffer.getvalue())


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        (bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504), r"Excel workbook \(\.xls\)"),
        (gzip.compress(b"id,date\n", mtime=0), "gzip"),
        (b"SQLite format 3" + bytes(85), "SQLite"),
    ],
    ids=["xls", "gzip", "sqlite"],
)
def test_binary_format_is_named_in_the_error(read_content, content, format_name):
    with pytest.raises(TableError, match=format_name):
        read_content(content)


@pytest.mark.parametrize("column", ["PK", "PAR1"])
def test_column_name_that_resembles_a_signature_is_read(read_content, column):
    assert read_content(f"{column},id\n1,a\n")[0].header == (column, "id")


def test_find_columns_keys_indices_by_requested_spelling(read_content):
    table, _ = read_content("ID,Long  Neck\n")
    assert table.find_columns(["long_neck", "date", "id"]) == {"long_neck": 1, "id": 0}


def test_missing_column_error_suggests_closest_name(read_content):
    with pytest.raises(TableError, match="no column named 'label'; is it 'lable'"):
        read_content("id,lable\n")[0].require_column("label")


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e999", "1_0", "1.234,5", "%", "yes"])
def test_parse_number_rejects_invalid_text(cell):
    with pytest.raises(ValueError, match="is not a number"):
        parse_number(cell)


@given(st.text("'=+-@ \t\ra", max_size=4))
def test_escaped_cell_is_not_formula_and_round_trips(cell):
    assert not escape_cell(cell).startswith(tuple("=+-@ \t\r"))
    assert unescape_cell(escape_cell(cell)) == cell
