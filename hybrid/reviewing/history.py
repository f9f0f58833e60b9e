"""Undo for decisions, with one stack for each browser tab."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hybrid.errors import HybridError
from hybrid.reviewing.corrections import Cells, Corrections, Key


class ConflictError(HybridError):
    """Another tab, server or program has changed the decision that a request is based on."""


class _Change(NamedTuple):
    before: Cells | None
    after: Cells | None
    previous_tab: str | None


class History:
    """Writes to `corrections` and records how to revert each step.

    Call its methods inside `corrections.open_transaction`.
    """

    def __init__(self, corrections: Corrections) -> None:
        self._corrections = corrections
        self._stacks: dict[str, list[tuple[Sequence[int], dict[Key, _Change]]]] = defaultdict(list)
        self._last_tabs: dict[Key, str | None] = {}

    def apply_changes(self, tab: str, image_indices: Sequence[int], rows: Mapping[Key, Cells | None]) -> None:
        """Saves `rows` as one undo step.

        Args:
            tab: The id of the browser tab that owns the step.
            image_indices: The images that the step changes.
            rows: The new cells for each key, or None to delete the row.
        """
        changes = {
            key: _Change(self._corrections.get_row(key), cells, self._last_tabs.get(key))
            for key, cells in rows.items()
        }
        self._corrections.update_rows(rows)
        self._last_tabs |= dict.fromkeys(rows, tab)
        self._stacks[tab].append((image_indices, changes))

    def undo_step(self, tab: str, traits: Collection[str]) -> Sequence[int]:
        """Reverts the last step of `tab`, skipping rows that were since modified elsewhere.

        Args:
            tab: The id of the browser tab.
            traits: The trait columns that are compared and restored, in addition to `label`.

        Returns:
            The step's image indices; empty if the tab has no step.

        Raises:
            ConflictError: Every row was modified elsewhere. The step is discarded.
        """
        if not self._stacks[tab]:
            return []
        image_indices, changes = self._stacks[tab][-1]
        columns = ("label", *traits)
        reverted: dict[Key, Cells | None] = {}
        for key, (before, after, _) in changes.items():
            current = self._corrections.get_row(key)
            if self._last_tabs[key] == tab and _select_cells(current, columns) == _select_cells(
                after, columns
            ):
                # Preserve the user's own columns, which may have been edited in a spreadsheet.
                restored_cells = _select_cells(before, (*columns, "decision", "predicted")) or {}
                reverted[key] = before and {**(current or before), **restored_cells}
        if reverted:
            self._corrections.update_rows(reverted)
        self._last_tabs |= {key: changes[key].previous_tab for key in reverted}
        self._stacks[tab].pop()
        if not reverted:
            raise ConflictError("Not undone: this decision has since been changed in another tab or program.")
        return image_indices


def _select_cells(cells: Cells | None, columns: Collection[str]) -> Cells | None:
    # Excel saves `true` as `TRUE`.
    return None if cells is None else {name: _normalize_boolean(cells.get(name, "")) for name in columns}


def _normalize_boolean(cell: str) -> str:
    return cell.lower() if cell in ("TRUE", "FALSE") else cell
