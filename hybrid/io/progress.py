"""Reports the progress, rate and remaining time of a run."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial

logger = logging.getLogger(__name__)

type ProgressCallback = Callable[[int, int], None]
"""Called with the number of processed images and the total number."""

_LOG_INTERVAL_SECONDS = 10
_MAX_TOTAL_WITHOUT_BAR = 32  # such a run ends before a bar could be read


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yields a callback that draws a bar if stderr is a terminal, and otherwise logs periodically.

    Timing starts at the first image, so that a download or a resume does not bias the remaining time.
    """
    start_time = last_log_time = 0.0
    update_bar: Callable[..., None] | None = None

    def report_progress(completed_count: int, total: int) -> None:
        nonlocal start_time, last_log_time, update_bar
        now = time.monotonic()
        if completed_count == 1:
            start_time = last_log_time = now
            update_bar = (
                stack.enter_context(_show_bar(total))
                if sys.stderr.isatty() and total > _MAX_TOTAL_WITHOUT_BAR
                else None
            )
            return
        rate = (completed_count - 1) / max(now - start_time, 1e-3)
        remaining = timedelta(seconds=(total - completed_count) // rate)
        description = f"{completed_count:,} of {total:,}, {rate:.0f} a second, {remaining} left"
        if update_bar:
            update_bar(completed=completed_count, description=description)
        elif now > last_log_time + _LOG_INTERVAL_SECONDS:
            last_log_time = now
            logger.info(description)

    with ExitStack() as stack:
        yield report_progress


@contextmanager
def _show_bar(total: int) -> Iterator[Callable[..., None]]:
    """Draws a bar, and redirects results and log messages for the same terminal above it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console, stderr = Console(stderr=True, soft_wrap=True), sys.stderr
    handlers = [
        handler
        for handler in logging.getLogger("hybrid").handlers
        if isinstance(handler, logging.StreamHandler)
    ]
    columns = BarColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        try:
            for handler in handlers:
                handler.setStream(sys.stderr)
            yield partial(bar.update, bar.add_task("", total=total))
        finally:
            for handler in handlers:
                handler.setStream(stderr)


class StdoutProxy(io.TextIOBase):
    """Resolves `sys.stdout` on each write, since a bar redirects it only after it is first drawn."""

    def write(self, text: str) -> int:
        return sys.stdout.write(text)

    def isatty(self) -> bool:
        return sys.stdout.isatty()
