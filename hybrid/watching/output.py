"""Streams the frame results and events of `hybrid watch` to its outputs."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from logging import getLogger
from pathlib import Path
from typing import TextIO

from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import rename_to_backup
from hybrid.language.statements import Rules
from hybrid.reporting.records import escape_surrogates, format_json_line
from hybrid.reporting.terminal import TerminalTable, escape_control_characters
from hybrid.watching.results import Event, FrameReference, FrameResult

logger = getLogger(__name__)

_TYPICAL_HEADING = "#12  frames 1000-1200, from 0:00:40.0"


def write_watch_results(
    results: Iterable[FrameResult | Event],
    output_format: str,
    stream: TextIO,
    rules: Rules,
    events_path: Path | None = None,
    image_directory: Path | None = None,
) -> Counter[str]:
    """Writes each result as soon as it is available.

    Args:
        results: The output of `watch`.
        output_format: `jsonl` for one line per frame, or `table` for one row per event.
        stream: The destination of those lines or rows.
        rules: The model's rules, for the table layout.
        events_path: A file that receives one JSON line per event.
        image_directory: A directory that receives the best crop of each event.

    Returns:
        The counts `frames`, `moving`, `unreadable` and `events`.

    Raises:
        UsageError: If `events_path` is an existing file that holds no events.
    """
    if image_directory:
        image_directory.mkdir(parents=True, exist_ok=True)
    event_log = _open_event_log(events_path) if events_path else None
    counts: Counter[str] = Counter()
    table = TerminalTable(stream, rules, [_TYPICAL_HEADING]) if output_format == "table" else None
    try:
        for result in results:
            if isinstance(result, Event):
                counts["events"] += 1
                _save_event(result, event_log, image_directory)
            else:
                _update_counts(result, counts)
            if table:
                stream.writelines(_format_rows(result, table, counts))
            elif isinstance(result, FrameResult):
                stream.write(format_json_line(result.record()))
            stream.flush()
    finally:
        if event_log:
            event_log.close()
        if table and counts["frames"]:
            totals = "frames: {frames:,}, with motion: {moving:,}, events: {events:,}".format_map(counts)
            stream.write(f"{table.format_totals() or chr(10) * bool(counts['events'])}{totals}\n")
    return counts


def _update_counts(frame_result: FrameResult, counts: Counter[str]) -> None:
    counts.update(frames=1, moving=int(frame_result.motion))
    counts["looming"] = counts["looming"] + 1 if frame_result.looming else 0
    if frame_result.verdict and frame_result.verdict.status == "error":
        counts["unreadable"] += 1
        logger.warning(
            escape_control_characters(f"{frame_result.input}: {frame_result.verdict.reasons[0].message}")
        )


def _format_rows(result: FrameResult | Event, table: TerminalTable, counts: Counter[str]) -> Iterator[str]:
    if isinstance(result, FrameResult):
        if counts["looming"] == 1:  # printed at once, since the event comes only when the track ends
            time_text = _format_time(result, ", at")
            yield f"LOOMING: something is coming closer in frame {result.frame}{time_text}\n"
        return
    if counts["events"] == 1:
        yield table.format_header()
    time_text = _format_time(result.first, ", from")
    heading = f"#{result.track}  frames {result.first.frame}-{result.last.frame}{time_text}"
    row, _, notes = table.format_row(replace(result.verdict, input=heading, because=[])).partition("\n")
    yield (
        f"{row}\n    best     {escape_control_characters(result.best.input)}, "
        f"frame {result.best.frame}\n{notes}"
    )


def _format_time(reference: FrameReference, prefix: str) -> str:
    """Formats the time of `reference` after `prefix`. Empty if the time is unknown or negative.

    >>> _format_time(FrameReference("a.mp4", 0, 3725.04), "at")
    'at 1:02:05.0'
    """
    if reference.time is None or reference.time < 0:
        return ""
    minutes, seconds = divmod(round(reference.time, 1), 60)
    return f"{prefix} {minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:04.1f}"


def _open_event_log(path: Path) -> TextIO:
    """Opens `path`, first renaming an earlier log to a backup, since camera events cannot be regenerated."""
    if path.is_file() and path.stat().st_size:
        check_overwrite(
            path, lambda file: b'"first_frame":' in file.readline(10_000), "does not hold events", "--events"
        )
        rename_to_backup(path)
    return path.open("w", encoding="utf-8")


def _save_event(event: Event, event_log: TextIO | None, image_directory: Path | None) -> None:
    record = event.record()
    if image_directory and event.verdict.status != "error":
        event.picture().save(jpeg := io.BytesIO(), "JPEG", quality=92)
        # The content digest in the name prevents overwriting another run's image.
        path = image_directory / f"{event.track:04}-{hashlib.sha256(jpeg.getvalue()).hexdigest()[:8]}.jpg"
        path.write_bytes(jpeg.getvalue())
        record["picture"] = str(path)
    if event_log:
        escaped_fields = {
            key: escape_surrogates(value) for key, value in record.items() if isinstance(value, str)
        }
        event_log.write(format_json_line(record | escaped_fields))
        event_log.flush()
