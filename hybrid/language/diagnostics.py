"""Diagnostics for rule files: errors with a code, a source location and a hint."""

import re
import unicodedata
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from hybrid.errors import UsageError
from hybrid.language.limits import MAX_DIAGNOSTICS

_MAX_CONTEXT_CHARS = 100  # quoted on each side of the offending text


@dataclass(frozen=True)
class Diagnostic:
    """One error in a rule file. `line` and `column` are 1-based; line 0 denotes the whole file."""

    code: str
    file: str
    line: int
    column: int
    message: str
    hint: str = ""
    text_before: str = field(default="", repr=False)
    """The source line is `text_before + offending_text + text_after`, truncated if long."""
    offending_text: str = ""
    text_after: str = field(default="", repr=False)

    def __str__(self) -> str:
        if not self.line:
            lines = [f"{self.file}: {self.message}"]
        else:
            indent = " " * _get_display_width(self.text_before)
            lines = [
                f"{self.file}:{self.line}:{self.column}: {self.message}",
                f"    {self.text_before}{self.offending_text}{self.text_after}",
                f"    {indent}{'^' * max(1, _get_display_width(self.offending_text))}",
            ]
        if self.hint:
            lines.append(f"    hint: {self.hint}")
        return "\n".join(map(_replace_control_characters, lines))


class RuleError(UsageError):
    """A rule file is invalid. `problems` holds every `Diagnostic`, in source order."""

    def __init__(self, problems: Iterable[Diagnostic]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        blocks = list(map(str, self.problems))
        if len(blocks) >= MAX_DIAGNOSTICS:
            blocks.append(f"stopped after {len(blocks):,} errors")
        elif len(blocks) > 1:
            blocks.append(f"{len(blocks)} errors")
        return "\n\n".join(blocks)


@dataclass
class SourceFile:
    """The text of one file. All files of a rule set append to the same `diagnostics` list."""

    name: str
    """The name used in `Origin.file`."""
    path: str
    """The path printed in diagnostics, which an editor can open."""
    text: str
    is_included: bool
    diagnostics: list[Diagnostic]

    @cached_property
    def _line_starts(self) -> array[int]:
        return array("L", (match.end() for match in re.finditer("^", self.text, re.MULTILINE)))

    def get_line_number(self, offset: int) -> int:
        """Returns the 1-based line number of the character at `offset`."""
        return bisect_right(self._line_starts, offset)

    def report_diagnostic(self, start: int, end: int, code: str, message: str, hint: str = "") -> None:
        """Records a diagnostic for `text[start:end]`.

        Raises:
            RuleError: If `MAX_DIAGNOSTICS` have been recorded.
        """
        line = self.get_line_number(start)
        line_start = self._line_starts[line - 1]
        line_end = self._line_starts[line] - 1 if line < len(self._line_starts) else len(self.text)
        end = min(end, line_end, start + _MAX_CONTEXT_CHARS)
        before = self.text[max(line_start, start - _MAX_CONTEXT_CHARS) : start]
        after = self.text[end : min(line_end, end + _MAX_CONTEXT_CHARS)]
        location = (self.path, line, start - line_start + 1)
        self.diagnostics.append(
            Diagnostic(
                code,
                *location,
                _truncate_message(message),
                _truncate_message(hint),
                before,
                self.text[start:end],
                after,
            )
        )
        if len(self.diagnostics) >= MAX_DIAGNOSTICS:
            raise self.make_error()

    def make_error(self) -> RuleError:
        """Returns a `RuleError` with the diagnostics of all files, sorted by location."""
        file_ranks = {
            file: rank
            for rank, file in enumerate(dict.fromkeys(diagnostic.file for diagnostic in self.diagnostics))
        }
        return RuleError(
            sorted(
                self.diagnostics,
                key=lambda diagnostic: (file_ranks[diagnostic.file], diagnostic.line, diagnostic.column),
            )
        )


def _truncate_message(message: str) -> str:
    return (
        message
        if len(message) <= 4 * _MAX_CONTEXT_CHARS
        else f"{message[: 2 * _MAX_CONTEXT_CHARS]}…{message[-_MAX_CONTEXT_CHARS:]}"
    )


def _replace_control_characters(text: str) -> str:
    """Returns `text` without control characters, which a terminal would interpret."""
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "\ufffd"
        for character in text
    )


def _get_display_width(text: str) -> int:
    """Returns the number of terminal cells that `text` occupies."""
    return sum(
        0
        if unicodedata.category(character) == "Mn"
        else 2
        if unicodedata.east_asian_width(character) in "WF"
        else 1
        for character in text
    )
