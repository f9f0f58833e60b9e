"""Imports a table with a row for each class and a column for each attribute."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import PurePath
from unicodedata import normalize

from hybrid.io.tables import TableReader, normalize_column_name, parse_boolean, parse_number, read_table
from hybrid.io.text import normalize_name
from hybrid.language.formulas import Formula, Has, Implies, IsA, Not, Value, make_disjunction
from hybrid.language.identifiers import UniqueNameGenerator
from hybrid.language.statements import BOOLEAN, Rule, Rules
from hybrid.language.taxonomy import Taxonomy

type Column = Mapping[int, str]
"""The cells of one attribute, keyed by line number."""
type CellAssertion = tuple[Formula, Fraction | None]
"""The formula that a cell asserts for its class, and the rule's weight."""

MAX_CELLS = 1_000_000

_CLASS_COLUMNS = ("class", "label", "species", "name")
_CHECK_MARKS = frozenset("x✓✔")
_SIGN_BOOLEANS = {"+": "yes", "-": "no", "−": "no"}
_SIGN_IN_A_VALUE = re.compile(r"[+<>≤≥]|(?<!\w)[-−]|[-−](?!\w)")
_SIGN_WORDS = {"+": "plus", "-": "minus", "−": "minus", "<": "under", ">": "over", "≤": "up to", "≥": "from"}
_MISSING_MARKERS = frozenset(("", "?", "na", "n/a", "nan"))

logger = logging.getLogger(__name__)


def read_attributes(
    path: str | os.PathLike[str], soft: float | None = None, numbers: str | None = None
) -> Rules:
    """Reads an attribute table. The arguments are those of `import_rules`.

    Returns:
        Rules with one trait per column, and one rule per distinct assertion in that column.

    Raises:
        HybridError: If the table is malformed, ambiguous or larger than `MAX_CELLS`.
    """
    with read_table(path, _CLASS_COLUMNS) as table:
        labels, columns = _read_columns(table)
    generate_name = UniqueNameGenerator()
    classes = {line: generate_name(label) for line, label in labels.items()}
    reader = _ColumnReader(table, None if soft is None else Fraction(str(soft)), numbers)
    reader.infer_scale(columns)
    traits: dict[str, tuple[Value, ...]] = {}
    rules: list[Rule] = []
    for heading, column in columns.items():
        trait = generate_name(heading)
        traits[trait], assertions = reader.read_column(trait, column)
        classes_by_assertion: dict[CellAssertion, list[Formula]] = defaultdict(list)
        for line, assertion in assertions.items():
            classes_by_assertion[assertion].append(IsA(classes[line]))
        rules += [
            Rule(Implies(make_disjunction(subjects), conclusion), weight)
            for (conclusion, weight), subjects in classes_by_assertion.items()
        ]
    root = generate_name(PurePath(path).stem)
    return Rules(Taxonomy(root, {root: tuple(classes.values())}), traits, rules=tuple(rules))


def _read_columns(table: TableReader) -> tuple[Column, dict[str, Column]]:
    class_index = table.find_column(*_CLASS_COLUMNS) or 0
    columns: dict[int, dict[int, str]] = {
        index: {}
        for index, name in enumerate(table.header)
        if index == class_index or normalize_column_name(name) not in ("", "id")
    }
    first_lines: dict[str, int] = {}
    for line, cells in table:
        if normalize_name(cells[class_index]) in ("total", "sum"):
            raise table.make_error(
                line, f"{cells[class_index]!r} looks like a row of totals; remove it, or rename the class"
            )
        if not cells[class_index]:
            raise table.make_error(line, "this row names no class")
        if (first_line := first_lines.setdefault(normalize_name(cells[class_index]), line)) != line:
            raise table.make_error(
                line, f"{cells[class_index][:40]!r} already has a row, at line {first_line}"
            )
        if len(first_lines) * len(cells) > MAX_CELLS:
            raise table.make_error(line, f"the table exceeds the limit of {MAX_CELLS:,} cells")
        for index, column in columns.items():
            column[line] = (
                cells[index] if index == class_index else normalize("NFKC", cells[index]).rstrip(".")
            )
    labels = columns.pop(class_index)
    if not (labels and columns):
        raise table.make_error(
            table.header_line, "expected a row for each class and a column for each attribute"
        )
    if (
        all(_try_parse_number(label) is not None for label in labels.values())
        and table.find_column(*_CLASS_COLUMNS) is None
    ):
        raise table.make_error(
            table.header_line, "the first column holds numbers; head the classes' column `class`"
        )
    return labels, {table.header[index]: column for index, column in columns.items()}


class _ColumnReader:
    def __init__(self, table: TableReader, soft: Fraction | None, numbers: str | None) -> None:
        self._table = table
        self._soft_weight = soft
        self._number_format = numbers

    def infer_scale(self, columns: Mapping[str, Column]) -> None:
        """Infers percentages if most non-integers exceed 1. An integer such as 4 may be a count, so it
        raises.
        """
        if self._number_format:
            return
        cells = {cell: line for column in columns.values() for line, cell in column.items()}
        above_one = {
            cell: value for cell in cells if "%" not in cell and (value := _try_parse_number(cell) or 0) > 1
        }
        below_one_count = sum(0 < (_try_parse_number(cell) or 0) < 1 for cell in cells)
        if sum(value % 1 > 0 for value in above_one.values()) > below_one_count:
            self._number_format = "percent"
            logger.info("%s: numbers are read as per cent", self._table.path)
        elif cell := next(iter(above_one), None):
            message = f"is {cell} per cent, or a value such as a count? Say --numbers percent or values"
            raise self._table.make_error(cells[cell], message)

    def read_column(self, trait: str, column: Column) -> tuple[tuple[Value, ...], dict[int, CellAssertion]]:
        """Returns the trait's domain, and the assertion for the class on each line."""
        distinct_cells = {normalize_name(cell) for cell in column.values()}
        if distinct_cells & _CHECK_MARKS and distinct_cells <= {"", *_CHECK_MARKS}:
            return BOOLEAN, {
                line: self._make_assertion(trait, Fraction(bool(cell))) for line, cell in column.items()
            }
        if "+" in distinct_cells and distinct_cells <= {*_SIGN_BOOLEANS, *_MISSING_MARKERS}:
            column = {line: _SIGN_BOOLEANS.get(cell, cell) for line, cell in column.items()}
        cells = {
            line: cell
            for line, cell in column.items()
            if normalize_name(cell) not in _MISSING_MARKERS and _try_parse_number(cell) != -1
        }
        probabilities = {cell: self._parse_probability(cell) for cell in dict.fromkeys(cells.values())}
        non_probability_lines = [line for line, cell in cells.items() if probabilities[cell] is None]
        if not non_probability_lines:
            assertion_by_cell = {
                cell: self._make_assertion(trait, probability)
                for cell, probability in probabilities.items()
                if probability is not None
            }
            return BOOLEAN, {line: assertion_by_cell[cell] for line, cell in cells.items()}
        if not self._is_categorical(cells, non_probability_lines):
            line = non_probability_lines[0]
            message = f"{trait} is {cells[line][:40]!r} here, and must be yes, no, a probability or empty"
            raise self._table.make_error(line, message)
        spellings = {normalize_name(cell): cell for cell in reversed(cells.values())}
        generate_name = UniqueNameGenerator()
        values = {
            key: str(int(value))
            if (value := _try_parse_number(key)) is not None
            else generate_name(_spell_out_signs(spellings[key]))
            for key in dict.fromkeys(map(normalize_name, cells.values()))
        }
        assertions = {
            line: (Has(trait, (values[normalize_name(cell)],)), self._soft_weight)
            for line, cell in cells.items()
        }
        return tuple(dict.fromkeys(values.values())), dict(assertions)

    def _is_categorical(self, cells: Column, non_probability_lines: list[int]) -> bool:
        """Returns whether a column holds words or counts, as opposed to probabilities with a typo."""
        numbers = {value for cell in set(cells.values()) if (value := _try_parse_number(cell)) is not None}
        if numbers and (self._number_format != "values" or any(value % 1 for value in numbers)):
            return False
        return any(value > 1 for value in numbers) or 2 * len(non_probability_lines) > len(cells)

    def _parse_probability(self, cell: str) -> Fraction | None:
        value = _try_parse_number(cell)
        if value is None:
            boolean = parse_boolean(cell)
            return None if boolean is None else Fraction(boolean)
        probability = Fraction(f"{value:.12g}") / (
            100 if self._number_format == "percent" and "%" not in cell else 1
        )
        return probability if 0 <= probability <= 1 else None

    def _make_assertion(self, trait: str, probability: Fraction) -> CellAssertion:
        weight = max(probability, 1 - probability)
        return Has(trait) if probability >= 0.5 else Not(
            Has(trait)
        ), self._soft_weight if weight == 1 else weight


def _spell_out_signs(value: str) -> str:
    """Replaces signs with words: an identifier cannot contain them, yet they may distinguish two values.

    >>> [_spell_out_signs(value).split() for value in ("A-", "<5 kg", "blue-grey")]
    [['A', 'minus'], ['under', '5', 'kg'], ['blue-grey']]
    """
    return _SIGN_IN_A_VALUE.sub(lambda sign: f" {_SIGN_WORDS[sign[0]]} ", value)


def _try_parse_number(cell: str) -> float | None:
    with suppress(ValueError):
        return parse_number(cell)
    return None
