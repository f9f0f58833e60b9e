"""Streams verdicts as a table, JSON Lines or CSV."""

import codecs
import csv
import io
import os
import stat
from collections.abc import Iterable
from typing import Any, TextIO

import orjson

from hybrid.errors import UsageError
from hybrid.io.tables import escape_cell
from hybrid.language.statements import BOOLEAN, Rules
from hybrid.verdict import Verdict

FORMATS = ("table", "jsonl", "csv")
COLUMNS = (
    *("input", "status", "answer", "probability", "codes", "reasons", "best", "best_probability"),
    *("because", "novelty", "conflict", "suggestion", "given", "box", "taken"),
)
DIGEST_COLUMNS = ("digest", "pixel_digest")
BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel reads a CSV file in the system's legacy code page."""


def write_verdicts(verdicts: Iterable[Verdict], output_format: str, stream: TextIO, rules: Rules) -> None:
    """Writes each verdict as soon as it is produced. `docs/records.md` describes the formats.

    Args:
        verdicts: Consumed lazily.
        output_format: One of `FORMATS`.
        stream: The destination.
        rules: The rules that produced the verdicts.

    Raises:
        UsageError: `output_format` is unknown.
    """
    if output_format == "table":
        from hybrid.reporting.terminal import write_table

        write_table(verdicts, stream, rules)
    elif output_format == "jsonl":
        stream.writelines(format_json_line(verdict.record()) for verdict in verdicts)
    elif output_format == "csv":
        formatter = CsvFormatter(rules, BYTE_ORDER_MARK if _is_empty_utf8_file(stream) else "")
        stream.writelines(map(formatter.format_lines, verdicts))
        stream.write(formatter.format_header() if formatter.posterior_names is None else "")
    else:
        raise UsageError(f"unknown format {output_format!r}; choose from {', '.join(FORMATS)}")


def _is_empty_utf8_file(stream: TextIO) -> bool:
    """False for pipes, terminals and appended files, where a byte order mark would be read as text."""
    try:
        stream.flush()
        status = os.fstat(stream.fileno())
    except io.UnsupportedOperation:
        return False
    return (
        stat.S_ISREG(status.st_mode) and not status.st_size and codecs.lookup(stream.encoding).name == "utf-8"
    )


def format_json_line(record: dict[str, Any]) -> str:
    """Returns `record` as one line of JSON Lines, with any surrogates in its `input` escaped."""
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    try:
        return orjson.dumps(record, option=options).decode()
    except orjson.JSONEncodeError:
        return orjson.dumps(record | {"input": escape_surrogates(record["input"])}, option=options).decode()


def escape_surrogates(name: str) -> str:
    r"""Returns `name` as valid Unicode. File names in a legacy encoding contain surrogates.

    >>> escape_surrogates("caf\udce9.jpg")
    'caf\\xe9.jpg'
    """
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class CsvFormatter:
    """Formats verdicts as CSV: `COLUMNS`, then a column for each posterior of the first verdict.

    Verdicts on images have no `p`; they get a column for each trait, followed by `DIGEST_COLUMNS`.

    Args:
        rules: The rules that produced the verdicts.
        prefix: Text that precedes the header, such as `BYTE_ORDER_MARK`.
    """

    def __init__(self, rules: Rules, prefix: str = "") -> None:
        self._prefix, self._has_digests = prefix, True
        self.posterior_names: list[str] | None = None
        self._trait_names = [
            trait if values == BOOLEAN else f"{trait}.{value}"
            for trait, values in rules.traits.items()
            for value in (values[1:] if values == BOOLEAN else values)
        ]

    def format_header(self) -> str:
        """Returns the prefix and the header line."""
        posterior_columns = (f"p({name})" for name in self.posterior_names or self._trait_names)
        return self._prefix + _format_csv_line(
            [*COLUMNS, *posterior_columns, *(DIGEST_COLUMNS if self._has_digests else ())]
        )

    def format_lines(self, verdict: Verdict) -> str:
        """Returns the row for `verdict`, preceded by the header on the first call."""
        if self.posterior_names is not None:
            return self.format_row(verdict)
        self.posterior_names, self._has_digests = list(verdict.p or self._trait_names), not verdict.p
        return self.format_header() + self.format_row(verdict)

    def format_row(self, verdict: Verdict) -> str:
        """Returns the row for `verdict`."""
        top_class = max(verdict.top, key=verdict.top.__getitem__, default="")
        cells = [
            escape_cell(escape_surrogates(verdict.input)),
            verdict.status,
            verdict.answer,
            verdict.probability,
            " ".join(dict.fromkeys(reason.code for reason in verdict.reasons)),
            escape_cell("; ".join(reason.message for reason in verdict.reasons)),
            top_class,
            verdict.top.get(top_class),
            escape_cell("; ".join(citation.rule for citation in verdict.because)),
            verdict.novelty,
            verdict.conflict,
            escape_cell(verdict.suggestion or ""),
            escape_cell(
                " ".join(
                    f"{name}={_format_fact_value(value)}" for name, value in (verdict.given or {}).items()
                )
            ),
            escape_cell(" ".join(map(str, verdict.box or ()))),
            verdict.taken,
        ]
        posteriors = verdict.p or {name: trait["p"] for name, trait in verdict.traits.items()}
        # Numbers need no quoting, and orjson prints them ten times as fast as the csv module does.
        probabilities = [posteriors.get(name) for name in self.posterior_names or self._trait_names]
        posterior_cells = (
            orjson.dumps(probabilities, option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:-1].replace("null", "")
        )
        digests = [verdict.digest or "", verdict.pixel_digest or ""] if self._has_digests else []
        return (
            ",".join([_format_csv_line(cells)[:-1], *([posterior_cells] if probabilities else []), *digests])
            + "\n"
        )


def _format_csv_line(cells: Iterable[object]) -> str:
    csv.writer(line := io.StringIO()).writerow(
        cells
    )  # the default line terminator makes it quote both \r and \n
    return line.getvalue()[:-2] + "\n"


def _format_fact_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
