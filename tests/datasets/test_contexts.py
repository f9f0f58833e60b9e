import pytest

from hybrid.batch.run import Run
from hybrid.datasets.contexts import ContextTable
from hybrid.errors import HybridError
from hybrid.io.discovery import find_images
from hybrid.io.path_matching import PathMatcher
from hybrid.language import parse_rules

RULES = parse_rules("context region in {africa, europe}\ncontext night")


@pytest.fixture
def read_contexts(tmp_path):
    """Reads the contexts of north/a.jpg, north/b.jpg and süd/a.jpg."""
    image_root = tmp_path / "card"
    for name in "north/a.jpg", "north/b.jpg", "süd/a.jpg":
        (image_root / name).parent.mkdir(parents=True, exist_ok=True)
        (image_root / name).touch()

    def write_and_read(text, paths=(str(image_root),)):
        (table := tmp_path / "contexts.csv").write_text(
            text.replace("CARD", str(image_root)), encoding="utf-8"
        )
        image_paths = list(find_images(paths))
        return list(
            map(ContextTable(table, RULES, PathMatcher(paths, image_paths)).get_contexts, image_paths)
        )

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "file,region,night\nnorth,europe,no\nnorth/b.jpg,,yes\nsüd/a.jpg,africa,",
        "file,region,night\ncard/north/,europe,0\ncard/north/b.jpg,,1\ncard/süd,africa,NA",
        "input,region,night\nCARD/north,europe,false\nCARD/north/b.jpg,,true\nCARD/süd/a.jpg,africa,",
        "Survey\n\nNight;File;REGION\nFALSE;North;Europe\n;;\nTRUE;north\\B.JPG;\n;su\u0308d\\a.jpg;Africa",
    ],
)
def test_file_and_directory_rows_match_in_any_path_spelling(read_contexts, text):
    north = {"region": "europe", "night": False}
    assert read_contexts(text) == [north, north | {"night": True}, {"region": "africa"}]


def test_unused_column_and_unmatched_image_are_logged(read_contexts, caplog):
    assert read_contexts("file,region,nigth\nnorth,europe,yes") == [{"region": "europe"}] * 2 + [{}]
    assert "did you mean night?" in caplog.text
    assert "no row for 1 of the images" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,region\nnorth,europe\nsüd,afrika", ":3: region is 'afrika'.*did you mean africa"),
        ("file,region\nnorth,europe\nnorth/,africa", ":3: north/ has an earlier row"),
        ("file,region\n,europe", ":2: the file is empty"),
        ("file,weather\nnorth,rain", ":1: no column names a context"),
        ("camera,region\nnorth,europe", "no column named 'file'"),
        ("file,region\nwest/a.jpg,europe", "none of its files"),
    ],
)
def test_invalid_table_error_names_cause(read_contexts, text, message):
    with pytest.raises(HybridError, match=message):
        read_contexts(text)


def test_path_matching_two_directories_is_rejected(read_contexts, tmp_path):
    with pytest.raises(HybridError, match="fit both"):
        read_contexts(
            "file,region\na.jpg,europe", [str(tmp_path / "card" / name) for name in ("north", "süd")]
        )


def test_context_row_overrides_given(model, image_directory, tmp_path):
    (table := tmp_path / "contexts.csv").write_text("file,region\n0001.jpg,africa\n")
    verdicts = Run(model, image_directory, given={"Region": "europe"}, contexts=table)
    regions = [[*verdict.given.values()] for verdict in verdicts]
    assert regions == [["europe"], ["africa"], ["europe"]]
