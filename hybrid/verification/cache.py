"""Caches successful verifications, so that a run with unchanged rules neither proves them nor imports z3."""

from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version

import orjson

from hybrid.io.cache import read_cache_entry, write_cache_entry
from hybrid.io.paths import get_cache_directory
from hybrid.language import unparse
from hybrid.language.acceptance import Thresholds
from hybrid.language.statements import Rules

FORMAT = 3
"""Part of the cache key. Increment it when the meaning of a check changes, so that old entries expire."""


class VerificationCacheEntry:
    """The record that `rules` passed verification with `thresholds`, in this version of the package."""

    def __init__(self, rules: Rules, thresholds: Thresholds | None) -> None:
        # The unparsed rules are hashed, not their sources, which `dataclasses.replace` would leave stale.
        key_parts = [FORMAT, version("hybrid-classifier"), unparse(rules), thresholds and asdict(thresholds)]
        self._key = sha256(orjson.dumps(key_parts, default=_to_json_value)).hexdigest()
        self._path = get_cache_directory("verified") / self._key

    def is_recorded(self) -> bool:
        """Returns whether `record_success` was called for equal rules and thresholds."""
        return read_cache_entry(self._path) == self._key.encode()

    def record_success(self) -> None:
        """Stores the entry. An unwritable cache is logged, and is not an error."""
        write_cache_entry(self._path, self._key.encode())


def _to_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset) else repr(value)
