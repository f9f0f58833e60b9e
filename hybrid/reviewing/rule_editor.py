"""The rule file in the page's editor, and the model that uses its rules."""

from pathlib import Path
from threading import RLock

from hybrid.errors import HybridError
from hybrid.io.paths import write_atomically
from hybrid.language import Rules, parse_sources, portable_sources, read_rules
from hybrid.language.loading import read_text
from hybrid.pipeline.model import Model
from hybrid.pipeline.verify import verify
from hybrid.verification import VerificationReport, require_verified_rules


class RuleEditor:
    """Applies edits that pass every check. Only `save_text` writes to disk.

    Args:
        model: The model that classified the images. Its own rule files are never overwritten.
        user_rules_path: The user's rule file, which is overwritten on save; None edits the model's
            rules.
        copy_directory: Where edits of the model's rules are saved. The next review starts from that
            copy.
    """

    def __init__(self, model: Model, user_rules_path: Path | None, copy_directory: Path) -> None:
        self._model, self._model_rules_path = model, Path(model.rules.path)
        self.rules = read_rules(user_rules_path) if user_rules_path else model.rules
        """The active rules, under which verdicts are computed."""
        sources = self.rules.sources if user_rules_path else portable_sources(self.rules)
        name = next(iter(sources))
        self.path = user_rules_path or copy_directory / name
        self._source_copies = (
            {} if user_rules_path else {copy_directory / name: text for name, text in sources.items()}
        )
        if not user_rules_path and self.path.exists():
            sources = read_rules(self.path).sources
        self._sources, self._main_name = dict(sources), next(iter(sources))
        self.text = sources[self._main_name]
        """The main file's text as last saved, or as initially read."""
        self.saved_rules = self.parse_text(self.text)
        self._initial_rules, self._disk_text = self.rules, self._read_text()
        self.compute_lock = RLock()
        """Held for all work in torch and z3, so that concurrent requests do not compete for the CPU."""

    @property
    def model(self) -> Model:
        """The model with the active rules."""
        with self.compute_lock:
            if self._model.rules is not self.rules:
                self._model = self._model.with_rules(self.rules)
            return self._model

    @property
    def is_edited(self) -> bool:
        """Whether the active rules differ semantically from those used to classify the images."""
        return self.rules != self._initial_rules

    @property
    def fit_rules_path(self) -> Path:
        """The rule file to pass to `fit`."""
        return self.path if self.path.exists() else self._model_rules_path

    def parse_text(self, text: str) -> Rules:
        """Parses `text` as the main file. It can include only files that were included initially.

        Raises:
            RuleError: `text` is invalid.
        """
        return parse_sources(self._sources | {self._main_name: text})

    def verify_text(self, text: str) -> VerificationReport:
        """Runs all verification checks on `text`, and returns their report.

        Raises:
            RuleError: `text` is invalid.
        """
        rules = self.parse_text(text)
        with self.compute_lock:
            return verify(rules)

    def apply_text(self, text: str) -> None:
        """Activates the rules in `text`, and recalibrates the thresholds for them.

        Raises:
            HybridError: `classify` would refuse these rules.
        """
        rules = self.parse_text(text)
        with self.compute_lock:
            model = self._model.with_rules(rules)
            model.verify_rules()
            self._model, self.rules = model, rules

    def save_text(self, text: str, base_text: str | None = None) -> None:
        """Verifies, activates and writes the rules.

        Args:
            text: The content of the main rule file.
            base_text: The saved text that the edit started from, to detect a save by another tab.

        Raises:
            HybridError: A check failed, the file was modified elsewhere, or it cannot be written.
        """
        with self.compute_lock:
            self._require_unchanged(base_text)
            require_verified_rules(self.parse_text(text))
            self.apply_text(text)
            self._require_unchanged(base_text)  # the file may have changed during verification
            self._write_text(text)

    def _require_unchanged(self, base_text: str | None) -> None:
        if self._read_text() != self._disk_text or base_text not in (None, self.text):
            raise HybridError(
                f"{self.path} was changed by another program or tab, so it is not overwritten. "
                "Copy your edits from the editor, and restart the review."
            )

    def _write_text(self, text: str) -> None:
        try:
            for path, included_text in self._source_copies.items():
                if path != self.path and not path.exists():
                    write_atomically(path, included_text.encode())
            write_atomically(self.path.resolve(), text.encode())
        except OSError as error:
            raise HybridError(f"Cannot save {self.path}: {error.strerror}") from error
        self.text, self.saved_rules, self._disk_text = text, self.rules, self._read_text()

    def _read_text(self) -> str | None:
        return read_text(self.path) if self.path.exists() else None
