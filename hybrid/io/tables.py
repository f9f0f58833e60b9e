"""The reader for all CSV input. It detects the separator and the header row."""

import csv
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from hybrid.errors import HybridError, find_closest_name
from hybrid.io.file_signatures import identify_binary_format
from hybrid.io.text import normalize_name

MAX_LINE_LENGTH = 2**22
MAX_HEADER_LINE = 30
"""The last line that may hold the header. Titles and notes may precede it."""

_SEPARATORS = ";,\t|"  # `;` wins the tie for a single column, which preserves decimal commas
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
_BOOLEAN_VALUES = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEAN_VALUES |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_FORMULA_PREFIX = re.compile(r"'*[\s=+@-]")

logger = logging.getLogger(__name__)


class TableError(HybridError):
    """A table that cannot be read. The message starts with `file:line:`."""


class TableReader:
    """A table's header, and an iterator over its rows. `read_table` creates it."""

    def __init__(self, path: str, lines: Iterator[str], is_known_column: Callable[[str], bool]) -> None:
        self.path = path
        first_lines = list(islice(lines, MAX_HEADER_LINE))
        separators = _SEPARATORS
        if first_lines and (directive := _SEPARATOR_DIRECTIVE.fullmatch(first_lines[0])):
            first_lines[0], separators = "\n", directive[1]
        candidates = [
            (_score_header(cells, is_known_column), -first_line, separator, last_line, cells)
            for separator in separators
            for first_line, last_line, cells in _sample_rows(first_lines, separator)
        ]
        if not candidates:
            raise self.make_error(1, "the table is empty; it needs a row of column names")
        _, negated_line, self._separator, self._lines_read, cells = max(candidates, key=lambda item: item[:2])
        self._lines = chain(first_lines[self._lines_read :], lines)
        self.header_line = -negated_line
        while not cells[-1]:
            cells.pop()
        self.header = tuple(cells)
        """The column names as written. One is empty above a column of row numbers."""
        self._column_indices: dict[str, int] = {}
        for index, name in enumerate(self.header):
            if name and self._column_indices.setdefault(normalize_column_name(name), index) != index:
                raise self.make_error(self.header_line, f"there are two columns named {name!r}")
        if any(line.strip(f"{_SEPARATORS} \r\n") for line in first_lines[: self.header_line - 1]):
            logger.info("%s: the table starts at line %d", path, self.header_line)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each non-blank row as its line number and one stripped cell per column."""
        width = len(self.header)
        reader = csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        line = self._lines_read + 1
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                if any(cells):
                    yield line, cells if len(cells) == width else self._trim_row(line, cells)
                line = self._lines_read + reader.line_num + 1
        except csv.Error as error:
            raise self.make_error(line, f"{error}; look for a stray or missing quotation mark") from None

    def find_column(self, *names: str) -> int | None:
        """Returns the index of the first of the aliases `names` that the table has, or None."""
        return next(
            (
                self._column_indices[key]
                for key in map(normalize_column_name, names)
                if key in self._column_indices
            ),
            None,
        )

    def find_columns(self, names: Iterable[str]) -> dict[str, int]:
        """Returns the index of each of `names` that the table has, keyed by the spelling in `names`."""
        return {name: index for name in names if (index := self.find_column(name)) is not None}

    def require_column(self, *names: str) -> int:
        """Returns the result of `find_column`. Raises `TableError` if the column is missing."""
        index = self.find_column(*names)
        if index is None:
            match = find_closest_name(names[0], self.header)
            hint = f"is it {match!r}?" if match else f"the header has {', '.join(self.header[:12])[:200]!r}"
            raise self.make_error(self.header_line, f"there is no column named {names[0]!r}; {hint}")
        return index

    def make_error(self, line: int, message: str) -> TableError:
        """Returns an error whose message is `path:line: message`."""
        return TableError(f"{self.path}:{line}: {message}")

    def _trim_row(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        if len(cells) > width and not any(cells[width:]):
            return cells[:width]
        hint = f"quote a cell that holds {self._separator!r}" if len(cells) > width else "is a cell missing?"
        message = f"this row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header {width}; {hint}"
        raise self.make_error(line, message)


@contextmanager
def read_table(
    path: str | os.PathLike[str], known_columns: Collection[str] | Callable[[str], bool] = ()
) -> Iterator[TableReader]:
    """Opens a UTF-8 table that is separated by commas, semicolons, tabs or vertical bars.

    Args:
        path: The CSV file.
        known_columns: Expected column names, or a predicate for them, to tell the header from a title.

    Raises:
        TableError: The file is binary, not UTF-8, empty or malformed.
    """
    keys = set() if callable(known_columns) else set(map(normalize_column_name, known_columns))
    name = os.fspath(path)
    with Path(path).open("rb") as binary_file, TextIOWrapper(binary_file, "utf-8-sig", newline="") as file:
        if binary_format := identify_binary_format(binary_file.peek()):
            raise TableError(f'{name}: this is {binary_format}, not a CSV file; export it as "CSV UTF-8"')
        yield TableReader(
            name,
            _read_lines(name, file),
            known_columns if callable(known_columns) else lambda cell: normalize_column_name(cell) in keys,
        )


def normalize_column_name(name: str) -> str:
    """Returns the key by which column names are compared. Case and the kind of word separator are ignored.

    >>> normalize_column_name("Long  Neck") == normalize_column_name("long_neck")
    True
    """
    return "_".join(normalize_name(name).split())


def parse_number(cell: str) -> float:
    """Parses a finite number, or raises `ValueError`. Values are fractions, so a comma is a decimal mark.

    >>> parse_number("0,9"), parse_number("12.5 %"), parse_number("1e-3")
    (0.9, 0.125, 0.001)
    """
    text = cell.strip().replace(",", ".").replace("−", "-")
    with suppress(ValueError):
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if math.isfinite(value) and "_" not in text:
            return value
    raise ValueError(f"{cell[:40]!r} is not a number")


def is_blank(cell: str) -> bool:
    """Returns whether `cell` is empty or a missing-value marker, such as R's `NA`.

    >>> is_blank("NA"), is_blank("n/a"), is_blank("0")
    (True, True, False)
    """
    return cell.lower() in ("", "na", "n/a")


def parse_boolean(cell: str) -> bool | None:
    """Parses true, yes, 1 and their opposites. Returns None for any other text.

    >>> parse_boolean("TRUE"), parse_boolean("no"), parse_boolean("0.9")
    (True, False, None)
    """
    return _BOOLEAN_VALUES.get(cell.strip().lower())


def escape_cell(cell: str) -> str:
    """Prevents a spreadsheet from evaluating `cell` as a formula. `unescape_cell` undoes it.

    >>> escape_cell("=cmd.jpg"), escape_cell("cat.jpg")
    ("'=cmd.jpg", 'cat.jpg')
    """
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Reverses `escape_cell`."""
    return cell.removeprefix("'") if _FORMULA_PREFIX.match(cell) else cell


def _read_lines(path: str, file: TextIO) -> Iterator[str]:
    try:
        while line := file.readline(MAX_LINE_LENGTH + 1):
            if len(line) > MAX_LINE_LENGTH:
                raise TableError(f"{path}: a line is longer than the limit of {MAX_LINE_LENGTH:,} characters")
            yield line
    except UnicodeDecodeError:
        raise TableError(f'{path}: this is not UTF-8 text; save it as "CSV UTF-8"') from None


def _sample_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the first line, last line and cells of each row, up to the first parse error."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first_line = 1
    with suppress(csv.Error):
        for row in reader:
            if any(cell.strip().strip(_SEPARATORS) for cell in row):
                yield first_line, reader.line_num, list(map(str.strip, row))
            first_line = reader.line_num + 1


def _score_header(cells: Sequence[str], is_known_column: Callable[[str], bool]) -> tuple[int, bool, int]:
    """Scores a header candidate by its known names, or, if it has none, by its number of text cells."""
    names = {cell for cell in cells if cell and is_known_column(cell)}
    later_cells = {cell for cell in cells[1:] if cell}
    if names:
        return len(names), bool(later_cells), 0
    words = [cell for cell in later_cells if cell[-1].isalpha() or cell[0].isalpha()]
    return 0, False, len(words)
