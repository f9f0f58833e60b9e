"""Timeouts and the memory limit of proofs."""

import time
from collections.abc import Callable

from hybrid.errors import UsageError

DEFAULT_TIMEOUT = 10.0
MEMORY_LIMIT_MB = 2048
_MAX_FULL_TIMEOUTS = 3
_MAX_TIMEOUTS = 30
_REDUCED_TIMEOUT_FRACTION = 0.01
_PASS_TIMEOUT_FACTOR = 3


class UndecidedError(Exception):
    """A proof ended as neither satisfiable nor unsatisfiable. The message gives the cause."""


class TimeBudget:
    """Tracks the deadline of the current proof.

    Rules that make one proof time out tend to make thousands time out. The timeout therefore drops to
    `_REDUCED_TIMEOUT_FRACTION` of `seconds` after `_MAX_FULL_TIMEOUTS` timeouts, and to 0 after
    `_MAX_TIMEOUTS`.

    Args:
        seconds: The timeout of one proof.

    Raises:
        UsageError: If `seconds` is not positive.
    """

    def __init__(self, seconds: float = DEFAULT_TIMEOUT) -> None:
        if not seconds > 0:
            raise UsageError(f"the timeout must be more than 0 seconds, not {seconds}")
        self.seconds, self._timeout_count = seconds, 0
        self.reset_deadline()

    def reset_deadline(self) -> None:
        """Sets the deadline for a new proof."""
        fraction = 1 if self._timeout_count < _MAX_FULL_TIMEOUTS else _REDUCED_TIMEOUT_FRACTION
        self._allowed_seconds = self.seconds * fraction if self._timeout_count < _MAX_TIMEOUTS else 0
        self._deadline = time.monotonic() + self._allowed_seconds

    @property
    def has_full_timeout(self) -> bool:
        """Whether the timeout of the current proof is not reduced."""
        return self._allowed_seconds == self.seconds

    def get_remaining_seconds(self) -> float:
        """Returns the seconds until the deadline of the current proof.

        Raises:
            UndecidedError: If the deadline has passed.
        """
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            raise self.record_timeout()
        return remaining_seconds

    def record_timeout(self) -> UndecidedError:
        """Counts a timeout, and returns the error for the caller to raise."""
        suffix = "" if self.has_full_timeout else " (timeout reduced after other proofs timed out)"
        self._timeout_count += 1
        return UndecidedError(f"z3 found no answer in {self._allowed_seconds:g} s{suffix}")

    def start_pass_timer(self) -> Callable[[], bool]:
        """Starts the timer of an advisory pass over all rules. Its expiry fails no check.

        Returns:
            A function that returns True until the deadline of the pass.
        """
        deadline = time.monotonic() + _PASS_TIMEOUT_FACTOR * max(self.seconds, DEFAULT_TIMEOUT)
        return lambda: time.monotonic() < deadline
