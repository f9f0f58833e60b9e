"""Streams evidence, such as another network's scores, from a CSV file with one case per row."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice

from hybrid.io.tables import normalize_column_name, read_table
from hybrid.language.evidence import Evidence, EvidenceError, EvidenceReader, Facts, override_evidence
from hybrid.language.statements import Rules

_MAX_BATCH_ROWS = 1024
_MAX_BATCH_VALUES = 2**20


def read_evidence_table(
    rules: Rules, path: str | os.PathLike[str], given: Facts | None = None
) -> Iterator[tuple[Evidence, list[str]]]:
    """Reads a table of evidence in batches.

    Args:
        rules: Declares the classes, traits and contexts that columns may name.
        path: The CSV file.
        given: Facts that override every row, as they override the predictions for an image.

    Yields:
        A batch of evidence, and the name of each of its rows: the `id` cell, or else the line number.

    Raises:
        TableError: A column or a value is invalid. The rows before an invalid value are yielded first.
    """
    reader = EvidenceReader(rules)
    values_per_row = len(rules.taxonomy.names) + len(rules.trait_values) + len(rules.rules)
    batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // values_per_row))
    with read_table(path, lambda name: normalize_column_name(name) == "id" or reader.has_name(name)) as table:
        id_column = table.find_column("id")
        evidence_columns = {
            name: index for index, name in enumerate(table.header) if name and index != id_column
        }
        try:
            reader.read_columns(dict.fromkeys(evidence_columns, ()), 0)
        except EvidenceError as error:
            raise table.make_error(
                table.header_line, f"{error} (a column holds evidence, or the row's `id`)"
            ) from None

        def parse_batch(rows: Sequence[tuple[int, list[str]]]) -> Iterator[tuple[Evidence, list[str]]]:
            columns = list(zip(*(cells for _, cells in rows), strict=True))
            try:
                evidence = reader.read_columns(
                    {name: columns[index] for name, index in evidence_columns.items()}, len(rows)
                )
            except EvidenceError as error:
                if error.case:
                    yield from parse_batch(rows[: error.case])
                line, cells = rows[error.case or 0]
                id_suffix = (
                    f" (id {cells[id_column][:80]!r})" if id_column is not None and cells[id_column] else ""
                )
                raise table.make_error(line, f"{error}{id_suffix}") from None
            names = [
                cells[id_column] if id_column is not None and cells[id_column] else f"line {line}"
                for line, cells in rows
            ]
            yield override_evidence(rules, evidence, given) if given else evidence, names

        remaining_rows = iter(table)
        while rows := list(islice(remaining_rows, batch_size)):
            yield from parse_batch(rows)
