"""Reads the contexts of images and directories from a CSV file."""

import logging
from pathlib import Path

from hybrid.errors import format_suggestion
from hybrid.io.path_matching import PathMatcher, iter_path_and_parents
from hybrid.io.tables import TableReader, read_table, unescape_cell
from hybrid.language.evidence import EvidenceError, EvidenceReader
from hybrid.language.formulas import Value
from hybrid.language.statements import Rules

logger = logging.getLogger(__name__)

_FILE_COLUMNS = ("file", "input", "path", "filename", "file_name", "photo", "image", "folder")


class ContextTable:
    """A table with a `file` column and one column per context. A directory's row applies to all below it.

    Args:
        path: The CSV file.
        rules: Declares the contexts.
        matcher: Resolves the `file` column to the images of the run.

    Raises:
        HybridError: The table is malformed, has conflicting rows, or matches no image.
    """

    def __init__(self, path: Path, rules: Rules, matcher: PathMatcher) -> None:
        with read_table(path, known_columns=[*_FILE_COLUMNS, *rules.contexts]) as table:
            file_column = table.require_column(*_FILE_COLUMNS)
            columns = _find_context_columns(table, rules, file_column)
            rows = [
                (line, unescape_cell(row[file_column]), [row[index] for index in columns.values()])
                for line, row in table
            ]
        if not rows:
            raise table.make_error(table.header_line, "there are no rows below the header")
        cells = {name: [row[index] for _, _, row in rows] for index, name in enumerate(columns)}
        try:
            contexts = EvidenceReader(Rules(contexts=rules.contexts)).read_columns(cells, len(rows)).contexts
        except EvidenceError as error:
            raise table.make_error(rows[error.case or 0][0], str(error)) from error
        self._matcher = matcher
        self._contexts_by_path: dict[str, dict[str, Value]] = {}
        row_paths = matcher.resolve_paths([name for _, name, _ in rows], path)
        for (line, name, _), row_path, context in zip(rows, row_paths, contexts, strict=True):
            if not name:
                raise table.make_error(line, f"the {table.header[file_column]} is empty")
            if self._contexts_by_path.setdefault(row_path, dict(context)) != context:
                raise table.make_error(line, f"{name} has an earlier row with different values")
        if unmatched := [
            image_path
            for canonical_path, image_path in matcher.images.items()
            if self._contexts_by_path.keys().isdisjoint(iter_path_and_parents(canonical_path))
        ]:
            logger.warning(
                "%s has no row for %s of the images, such as %s", path, len(unmatched), unmatched[0]
            )

    def get_contexts(self, image_path: str) -> dict[str, Value]:
        """Returns the contexts of an image. A row for a longer path overrides those of its parents."""
        row_paths = reversed(list(iter_path_and_parents(self._matcher.canonicalize_path(image_path))))
        return {
            name: value
            for row_path in row_paths
            for name, value in self._contexts_by_path.get(row_path, {}).items()
        }


def _find_context_columns(table: TableReader, rules: Rules, file_column: int) -> dict[str, int]:
    columns = table.find_columns(rules.contexts)
    unused = [
        name
        for index, name in enumerate(table.header)
        if name and index not in (file_column, *columns.values())
    ]
    if not columns:
        context_names = ", ".join(rules.contexts) or "none"
        raise table.make_error(
            table.header_line, f"no column names a context; the rules have {context_names}"
        )
    for name in unused:
        hint = format_suggestion(name, rules.contexts)
        logger.warning("%s: the column %r is not a context, and is ignored%s", table.path, name, hint)
    return columns
