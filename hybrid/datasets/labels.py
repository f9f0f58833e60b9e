"""Reads labelled images from class directories or a table."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from dateutil import parser as dates

from hybrid.errors import HybridError, format_suggestion
from hybrid.io.discovery import IMAGE_EXTENSIONS, PathLike, find_images
from hybrid.io.fingerprint import FINGERPRINT_COLUMNS, Fingerprint
from hybrid.io.images import UnreadableImageError
from hybrid.io.tables import TableReader, is_blank, read_table, unescape_cell
from hybrid.io.text import normalize_name
from hybrid.language.evidence import EvidenceError, read_evidence
from hybrid.language.statements import Rules

logger = logging.getLogger(__name__)

type _Row = tuple[int, list[str]]

OOD_LABEL = "none of these"
"""The label of an out-of-distribution (OOD) image: one that shows no class under the root."""

FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "photo")
LABEL_COLUMNS = ("label", "class", "species")
DATE_COLUMNS = (
    "date",
    "datetime",
    "date_time",
    "datetimeoriginal",
    "date_time_original",
    "timestamp",
    "taken",
)
_MAX_DISPLAYED_UNKNOWN_LABELS = 100
_UNCERTAIN_LABEL_HINTS = dict.fromkeys(
    ("", "unknown", "unsure", "unidentified"),
    f"; give a group if you know one, `{OOD_LABEL}` if it is no class of yours, or else no label",
)
_MISSPELLING_SIMILARITY = 0.8  # the difflib ratio of "hrose" and "horse"
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_STARTS_WITH_DAY_OR_MONTH = re.compile(r"(\d\d?)[/.-]")


@dataclass(frozen=True)
class LabelledImage:
    """An image file with its class label, trait labels and grouping data."""

    path: str
    label: str | None = None
    """A leaf or group as the rules spell it, `OOD_LABEL`, or None where only traits are known."""
    traits: Mapping[str, str] = field(default_factory=dict)
    sample_group: str | None = None
    """Equal for images that are statistically dependent."""
    day: date | None = None


def read_labels(
    sources: PathLike | Iterable[PathLike], rules: Rules, allow_unknown_labels: bool = False
) -> list[LabelledImage]:
    """Reads the images and labels of class directories and CSV files.

    Args:
        sources: Directories and tables. If two of them label one file, the later one takes precedence.
        rules: Declares the classes and traits.
        allow_unknown_labels: Maps a label that `rules` lacks to `OOD_LABEL`, unless it resembles a class
            name or no label at all is known.

    Returns:
        One entry for each distinct file.

    Raises:
        HybridError: A source is missing, empty or malformed, or has an unknown label.
    """
    matcher = LabelMatcher(rules)
    images: dict[str, LabelledImage] = {}
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not source.exists():
            raise HybridError(f"{source}: no such file or directory")
        if source.suffix.lower() in IMAGE_EXTENSIONS and source.is_file():
            raise HybridError(
                f"{source}: this image has no label; pass a directory of class directories, or a table"
            )
        source_images = list(
            _read_class_directories(source, matcher)
            if source.is_dir()
            else _read_label_table(source, matcher)
        )
        if not source_images:
            raise HybridError(f"{source}: there are no labelled images here")
        for image in source_images:
            key = os.path.realpath(image.path)
            images[key] = _merge_labels(images[key], image) if key in images else image
    matcher.report_unknown_labels(
        allow_unknown_labels and any(image.label != OOD_LABEL for image in images.values())
    )
    return list(images.values())


def _merge_labels(earlier: LabelledImage, later: LabelledImage) -> LabelledImage:
    """Each cell of `later` that is not empty replaces that of `earlier`.

    A row that gives only traits keeps the class label, and one that gives only a class keeps the traits.
    """
    return replace(
        later,
        label=later.label or earlier.label,
        traits={**earlier.traits, **later.traits},
        sample_group=later.sample_group or earlier.sample_group,
        day=later.day or earlier.day,
    )


def read_ood_samples(directory: PathLike | None) -> list[LabelledImage]:
    """Labels the images below `directory` with `OOD_LABEL`. Raises `HybridError` if there are none."""
    if directory is None:
        return []
    if not Path(directory).exists() or not (source_images := list(find_images(directory))):
        raise HybridError(f"{directory}: there are no images here")
    return [LabelledImage(path, OOD_LABEL) for path in source_images]


def make_label_key(text: str) -> str:
    """Returns the comparison key of a label: case-folded, without spaces and punctuation.

    >>> make_label_key("Sea-Lion ") == make_label_key("sea_lion") == make_label_key("SeaLion")
    True
    """
    return "".join(re.findall(r"[^\W_]+", normalize_name(text)))


class LabelMatcher:
    """Maps the spelling of a label to the name of a class or group in `rules`."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        names = (OOD_LABEL, *rules.taxonomy.names)
        self._spellings = {make_label_key(name): name for name in names} | {
            normalize_name(name): name for name in names
        }
        self._unknown_labels: dict[str, tuple[str, str]] = {}
        self._unknown_counts: Counter[str] = Counter()

    def find_label(self, text: str) -> str | None:
        """Returns the class, group or `OOD_LABEL` that `text` spells, or None."""
        spellings = (
            normalize_name(text),
            make_label_key(text),
            make_label_key(text.casefold().removeprefix("some ")),
        )
        return next((self._spellings[key] for key in spellings if key in self._spellings), None)

    def resolve_label(self, text: str, location: object) -> str:
        """Like `find_label`, but records an unknown label with its `location` and returns `OOD_LABEL`."""
        if (name := self.find_label(text)) is None:
            self._unknown_labels.setdefault(make_label_key(text), (text, str(location)))
            self._unknown_counts[make_label_key(text)] += 1
        return name or OOD_LABEL

    def report_unknown_labels(self, allow_unknown_labels: bool) -> None:
        """Raises one `HybridError` for all recorded labels that are not allowed, or else logs a warning."""
        messages = [
            f"{location}: {text!r} is no class or group of {self.rules.path}"
            + (
                _UNCERTAIN_LABEL_HINTS.get(key)
                or format_suggestion(text, self.rules.taxonomy.names)
                or "; add it to `classes`"
            )
            for key, (text, location) in islice(self._unknown_labels.items(), _MAX_DISPLAYED_UNKNOWN_LABELS)
            if not allow_unknown_labels
            or get_close_matches(key, self._spellings, cutoff=_MISSPELLING_SIMILARITY)
        ]
        if messages:
            raise HybridError("\n".join(messages))
        if self._unknown_labels:
            counts = ", ".join(
                f"{text!r} ({self._unknown_counts[key]:,})" for key, (text, _) in self._unknown_labels.items()
            )
            logger.warning(
                "The model has no such classes, so these images count as out-of-distribution samples: %s.",
                counts,
            )


def _read_class_directories(root: Path, matcher: LabelMatcher) -> Iterator[LabelledImage]:
    """A subdirectory that names a subclass narrows the label. Other subdirectory names are ignored."""
    taxonomy = matcher.rules.taxonomy
    for path in find_images(root):
        directories = Path(path).relative_to(root).parts[:-1]
        if not directories:
            raise HybridError(
                f"{path}: this image has no label; move it to a directory named after its class"
            )
        label = matcher.resolve_label(directories[0], root / directories[0])
        for nested_label in filter(None, map(matcher.find_label, directories[1:])):
            label = (
                nested_label if nested_label != OOD_LABEL and taxonomy.is_a(nested_label, label) else label
            )
        yield LabelledImage(path, label)


def _read_label_table(path: Path, matcher: LabelMatcher) -> Iterator[LabelledImage]:
    rules = matcher.rules
    with read_table(
        path, known_columns=(*FILE_COLUMNS, *LABEL_COLUMNS, *DATE_COLUMNS, "group", *rules.traits)
    ) as table:
        file_column = table.require_column(*FILE_COLUMNS)
        date_column, group_column = table.find_column(*DATE_COLUMNS), table.find_column("group")
        traits = table.find_columns(rules.traits)
        label_column = table.find_column(*LABEL_COLUMNS) if traits else table.require_column(*LABEL_COLUMNS)
        rows = _drop_stale_rows(table, list(table), file_column)
    _warn_of_unhashed_decisions(table, rows)
    days = (
        _parse_days(table, [(line, cells[date_column]) for line, cells in rows])
        if date_column is not None
        else {}
    )
    first_labels: dict[str, tuple[int, str | None]] = {}
    for line, cells in rows:
        label_text = "" if label_column is None else unescape_cell(cells[label_column])
        facts = {trait: cells[column] for trait, column in traits.items() if not is_blank(cells[column])}
        name = (
            None
            if is_blank(label_text) and not matcher.find_label(label_text)
            else matcher.resolve_label(label_text, f"{path}:{line}")
        )
        if not cells[file_column]:
            raise table.make_error(line, "this row names no file")
        try:
            if facts:
                read_evidence(rules, facts)
        except EvidenceError as error:
            raise table.make_error(line, str(error)) from None
        image_path = _resolve_path(table, cells[file_column])
        if name or facts:
            first_line, first_label = first_labels.setdefault(image_path, (line, name))
            if first_label != name:
                raise table.make_error(
                    line, f"{cells[file_column]} is {name} here, but {first_label} on line {first_line}"
                )
            group_name = (
                None
                if group_column is None or is_blank(cells[group_column])
                else normalize_name(cells[group_column])
            )
            yield LabelledImage(image_path, name, facts, group_name, days.get(line))


def _resolve_path(table: TableReader, cell: str) -> str:
    return str(Path(table.path).parent / unescape_cell(cell).replace("\\", "/"))


def _drop_stale_rows(table: TableReader, rows: list[_Row], file_column: int) -> list[_Row]:
    """Drops the rows whose fingerprint is not that of the image now at their path.

    A row without a fingerprint applies to any image there, unless another row matches that image.
    """
    sha256_column, thumbnail_column = map(table.find_column, FINGERPRINT_COLUMNS)
    if sha256_column is None or thumbnail_column is None:
        return rows
    rows_by_path: dict[str, list[_Row]] = defaultdict(list)
    for line, cells in rows:
        rows_by_path[_resolve_path(table, cells[file_column])].append((line, cells))

    def select_rows(path: str) -> list[_Row]:
        hashed = [row for row in rows_by_path[path] if row[1][sha256_column]]
        unhashed = [row for row in rows_by_path[path] if not row[1][sha256_column]]
        if not hashed:
            return unhashed
        try:
            fingerprint = Fingerprint(path)
            return [
                row
                for row in hashed
                if fingerprint.matches_hashes(row[1][sha256_column], row[1][thumbnail_column])
            ] or unhashed
        except UnreadableImageError:  # it is reported with the other unreadable images
            return hashed[-1:]

    current = sorted(row for path in rows_by_path for row in select_rows(path))
    current_lines = {line for line, _ in current}
    if stale := [(line, cells) for line, cells in rows if cells[sha256_column] and line not in current_lines]:
        line, cells = stale[0]
        logger.warning(
            "%s:%d: %s has been replaced since it was labelled; rows of replaced images are left out (%s).",
            table.path,
            line,
            cells[file_column],
            f"{len(stale):,}",
        )
    return current


def _warn_of_unhashed_decisions(table: TableReader, rows: list[_Row]) -> None:
    decision_column, sha256_column = table.find_column("decision"), table.find_column(FINGERPRINT_COLUMNS[0])
    if decision_column is None or table.find_column("predicted") is None:  # not written by `review`
        return
    hash_columns = [
        column for column in (sha256_column, table.find_column("source_sha256")) if column is not None
    ]
    if count := sum(
        bool(cells[decision_column]) and not any(cells[column] for column in hash_columns)
        for _, cells in rows
    ):
        logger.warning(
            "%s: decisions without a sha256 (%s) are applied to whatever image now has their path.",
            table.path,
            f"{count:,}",
        )


def _parse_days(table: TableReader, cells: Sequence[tuple[int, str]]) -> dict[int, date]:
    """Returns the day of each line. Days are only compared for equality, so an ambiguous order is safe."""
    leading_numbers = {text: _STARTS_WITH_DAY_OR_MONTH.match(text) for _, text in cells}
    day_first = any(match and int(match[1]) > 12 for match in leading_numbers.values())
    days = {}
    for line, text in cells:
        try:
            if serial := re.fullmatch(r"(\d{5})([.,]\d+)?", text):
                days[line] = _SPREADSHEET_EPOCH + timedelta(int(serial[1]))
            elif unix_time := re.fullmatch(r"(1\d{9})(\d{3}|[.,]\d+)?", text):  # seconds or milliseconds
                days[line] = datetime.fromtimestamp(int(unix_time[1]), UTC).date()
            elif not is_blank(text):
                iso_text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # as EXIF writes it
                is_day_first = day_first and leading_numbers[text] is not None
                days[line] = dates.parse(
                    iso_text, dayfirst=is_day_first, ignoretz=True, default=datetime.min
                ).date()
        except ValueError, OverflowError:
            raise table.make_error(line, f"{text!r} is not a date; write it like 2015-11-30") from None
    return days
