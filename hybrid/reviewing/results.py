"""Reads the verdicts of a run from JSON Lines or CSV, and sorts them by uncertainty."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from hybrid.errors import HybridError, UsageError
from hybrid.io.images import Box, Crop, ImageSource
from hybrid.io.tables import parse_number, read_table, unescape_cell
from hybrid.language.statements import Rules
from hybrid.reporting.records import DIGEST_COLUMNS
from hybrid.verdict import Reason, Status

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 50
_COLUMNS = ("input", "status", "answer", "probability", "codes", "reasons", "best", "best_probability")
_FACT_PATTERN = re.compile(r"(\S+)=(.*?)(?= \S+=|$)")
_RANKS = {"rule_conflict": 0, "unknown": 1, "partial": 2, "known": 3, "nothing_detected": 4, "error": 5}


class ResultRow(msgspec.Struct, gc=False):
    """The fields of a record that the page needs. The others, most of the file, are not parsed."""

    input: str
    status: Status
    answer: str | None = None
    probability: float | None = None
    reasons: tuple[Reason, ...] = ()
    top: dict[str, float] = {}
    given: dict[str, str | bool | float | None] | None = None
    box: Box | None = None
    taken: str | None = None
    digest: str | None = None
    pixel_digest: str | None = None

    @property
    def rank(self) -> int:
        """The sort key: rule conflicts first; empty and unreadable images last."""
        for reason in self.reasons:
            if reason.code in _RANKS:
                return _RANKS[reason.code]
        return _RANKS[self.status]

    @property
    def is_uncertain(self) -> bool:
        return self.rank < _RANKS["known"]


class ResultSet:
    """The records of a run. `rows` are sorted with the most uncertain first.

    Args:
        path: JSON Lines or CSV from `classify`.
        image_root: The base of relative inputs; by default the working directory or that of `path`.
        boxes_are_crops: Whether a verdict is about its `box` alone. If not, `box` marks a change in a frame.

    Raises:
        HybridError: If the file has no records or an invalid one, or its images cannot be found.
    """

    def __init__(self, path: Path, image_root: Path | None = None, boxes_are_crops: bool = True) -> None:
        self.path, self.boxes_are_crops = path, boxes_are_crops
        read_rows = _read_csv if path.suffix.lower() == ".csv" else _read_json_lines
        rows = {(row.input, row.box): row for row in read_rows(path)}
        if not rows:
            raise HybridError(f"{path}: there are no records here")
        self.rows = sorted(rows.values(), key=lambda row: (row.rank, row.probability or 0))
        self._image_root = _find_image_root(
            self.rows, [image_root] if image_root else [Path(), path.parent], path
        )
        self.uncertain_indices = range(sum(row.is_uncertain for row in self.rows))
        self.by_answer: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self.rows):
            if row.answer:
                self.by_answer[row.answer].append(index)

    def get_image_path(self, row: ResultRow) -> str:
        """Returns the absolute path of the record's image."""
        return os.path.normpath(os.path.join(self._image_root, row.input))  # noqa: PTH118 - ten times as fast

    def get_crop_box(self, row: ResultRow) -> Box | None:
        """Returns the box that the verdict is about, or None for the whole image."""
        return row.box if self.boxes_are_crops else None

    def get_source(self, row: ResultRow) -> ImageSource:
        """Returns the image or the crop that the verdict is about."""
        box = self.get_crop_box(row)
        return Crop(self.get_image_path(row), box) if box else self.get_image_path(row)

    def require_model(self, rules: Rules) -> None:
        """Raises `UsageError` if these rules cannot have given the results."""
        names = {*self.by_answer, *(name for row in self.rows[:_SAMPLE_SIZE] for name in row.top)}
        if unknown_names := sorted(names - set(rules.taxonomy.names)):
            raise UsageError(
                f"{self.path} contains {unknown_names[0]!r}, which is not a class of {rules.path}. "
                "Give the --model and --rules that the images were classified with."
            )


def _read_json_lines(path: Path) -> Iterator[ResultRow]:
    decode = msgspec.json.Decoder(ResultRow).decode
    with path.open("rb", buffering=2**20) as file:
        for line_number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    yield decode(line.removeprefix(b"\xef\xbb\xbf"))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if line_number > 1 and not line.endswith(b"\n"):
                    logger.warning("%s:%d: the last record is cut off, and is left out", path, line_number)
                    return
                raise HybridError(
                    f"{path}:{line_number}: not a UTF-8 record of `hybrid classify` ({error}); "
                    "review takes an --output that ends in .jsonl or .csv"
                ) from None


def _read_csv(path: Path) -> Iterator[ResultRow]:
    """Reads CSV as `classify` wrote it, or as a spreadsheet saved it again."""
    with read_table(path, known_columns=_COLUMNS) as table:
        columns = list(map(table.require_column, (*_COLUMNS, "given", "box")))
        optional = {
            key: column
            for key in ("taken", *DIGEST_COLUMNS)
            if (column := table.find_column(key)) is not None
        }
        for line, cells in table:
            name, status, answer, probability, codes, message, best, best_probability, given, box = (
                unescape_cell(cells[column]) for column in columns
            )
            # The messages share one cell, so they make one reason, with the code that sets the rank.
            code = min(codes.split(), key=lambda code: code not in _RANKS, default=None)
            try:
                record = {
                    "input": name,
                    "status": status.lower(),
                    "answer": answer or None,
                    "probability": parse_number(probability) if probability else None,
                    "reasons": [{"code": code, "message": message}] if code else [],
                    "top": {best: parse_number(best_probability)} if best else {},
                    "given": dict(_FACT_PATTERN.findall(given)) or None,
                    "box": list(map(parse_number, box.split())) or None,
                    **{key: cells[column] or None for key, column in optional.items()},
                }
                yield msgspec.convert(record, ResultRow)
            except (ValueError, msgspec.ValidationError) as error:
                raise table.make_error(line, f"not a record of `hybrid classify` ({error})") from None


def _find_image_root(rows: Sequence[ResultRow], directories: Sequence[Path], path: Path) -> str:
    """Returns the directory that holds most of a sample. One root serves all rows: cameras reuse names."""
    sample = [row.input for row in rows[:: len(rows) // _SAMPLE_SIZE + 1] if row.status != "error"]
    existing = {
        root: {os.path.realpath(file) for name in sample if os.path.isfile(file := Path(root, name))}  # noqa: PTH113
        for root in map(os.path.realpath, directories)
    }
    best, *others = sorted(existing, key=lambda root: -len(existing[root]))
    hint = "Give the directory that `hybrid classify` was run in as --photos."
    if sample and not existing[best]:
        raise HybridError(
            f"{path}: its images, such as {sample[0]!r}, are not in {' or '.join(existing)}. {hint}"
        )
    if any(
        len(existing[other]) == len(existing[best]) and existing[other] != existing[best] for other in others
    ):
        raise UsageError(f"{path}: its paths fit both {' and '.join(existing)}. {hint}")
    return best
