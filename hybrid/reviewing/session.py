"""The state of one review: results, decisions and the rule editor. It is independent of HTTP."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from threading import Event, Lock

import numpy as np

from hybrid.datasets.labels import OOD_LABEL, LabelMatcher, make_label_key
from hybrid.errors import HybridError, UsageError
from hybrid.explanation import Explanation, explain_proposal
from hybrid.explanation.counterfactuals import merge_facts
from hybrid.io.images import Box, ImageSource
from hybrid.language.evidence import read_evidence
from hybrid.language.identifiers import to_identifier
from hybrid.perception.encoders.backends import Features
from hybrid.pipeline.model import Model
from hybrid.pipeline.regions.fixed_camera import FixedCameraProposer
from hybrid.pipeline.regions.jobs import ExtractionJob
from hybrid.pipeline.regions.proposer import WHOLE_REGION, Proposal, Region, crop_image, restore_regions
from hybrid.reviewing import clustering
from hybrid.reviewing.corrections import UTF8_BOM, Cells, Corrections, Key, format_csv_line
from hybrid.reviewing.decisions import DecisionIndex
from hybrid.reviewing.history import ConflictError, History
from hybrid.reviewing.integrity import IntegrityChecker
from hybrid.reviewing.results import ResultRow, ResultSet
from hybrid.reviewing.rule_editor import RuleEditor

logger = logging.getLogger(__name__)


class ReviewSession:
    """Identifies each record by its index in `results.rows`. All methods are thread-safe.

    The arguments are those of `review`.
    """

    def __init__(
        self,
        results: Path,
        model: Model,
        rules: Path | None = None,
        corrections: Path | None = None,
        image_root: Path | None = None,
        fixed_camera: bool = False,
    ) -> None:
        self._model = model = model.with_regions(fixed_camera=fixed_camera)
        self.proposer = model.proposer
        self.results = ResultSet(results, image_root, boxes_are_crops=not self.proposer.compares_frames)
        self.rule_editor = RuleEditor(model, rules, results.with_name(f"{results.stem}-rules"))
        self.results.require_model(self.rule_editor.rules)
        corrections = corrections or results.with_name(f"{results.stem}-corrections.csv")
        self.corrections = Corrections(corrections, self.rule_editor.saved_rules.traits)
        self.clusters: list[list[int]] | None = None
        """Clusters of similar uncertain images; None until `find_clusters` returns."""
        self.extracted_count = 0
        self.integrity = IntegrityChecker(self.results, self._get_network_input, model.backbone.spec.size)
        self.decisions = DecisionIndex(self.results, self.corrections, self.integrity)
        self._history = History(self.corrections)
        self._regions: dict[tuple[str, Box | None], Region] = {}
        self._regions_lock = Lock()

    def get_queue(self, name: str) -> Sequence[int]:
        """Returns the queue `uncertain`, `all`, `answer:zebra` or `cluster:0`. Raises `LookupError`."""
        kind, _, key = name.partition(":")
        queues: dict[str, Mapping[str, Sequence[int]]] = {
            "uncertain": {"": self.results.uncertain_indices},
            "all": {"": range(len(self.results.rows))},
            "answer": dict(self.results.by_answer),
            "cluster": {str(number): members for number, members in enumerate(self.clusters or ())},
        }
        return queues[kind][key]

    def get_decision(self, index: int) -> Cells | None:
        """Returns the decision on the image that was classified, which may since have been replaced."""
        key = self.decisions.find_key(self.results.rows[index])
        return key and self.corrections.get_row(key)

    def get_revision(self, index: int) -> str:
        """Returns a token that changes with the label and traits of the record's decision."""
        cells = self.get_decision(index)
        if cells is None:
            return ""
        names = ("label", *self.rule_editor.saved_rules.traits)
        return repr(sorted((name, cells[name].casefold()) for name in names if cells.get(name)))

    def find_first_undecided(self, queue: Sequence[int]) -> int:
        """Returns the offset in `queue` of the first record without a decision, or else 0."""
        return next((offset for offset, index in enumerate(queue) if self.get_decision(index) is None), 0)

    def save_decision(
        self,
        indices: Sequence[int],
        label: str | None,
        facts: Mapping[int, Mapping[str, str]],
        tab: str = "",
        revisions: Mapping[int, str] | None = None,
    ) -> None:
        """Saves a label with the traits among each record's `facts`, as one step of `tab`.

        An empty label confirms that there is no answer, and None withdraws the decision.

        Raises:
            HybridError: If `fit` would reject the decision. Nothing is saved.
            ConflictError: If `revisions` are out of date. Nothing is saved.
        """
        rows = self.results.rows
        # Checking traits may wait for a proof, so it is done before the file is locked.
        traits = {index: self._check_traits(label or "", facts.get(index, {})) for index in indices}
        with self.corrections.open_transaction():
            for index, revision in (revisions or {}).items():
                if self.get_revision(index) != revision:
                    raise ConflictError(
                        f"The decision on {rows[index].input} was changed in another tab or program."
                    )
            changes: dict[Key, Cells | None] = {}
            if label is None:
                changes = {key: None for index in indices if (key := self.decisions.find_key(rows[index]))}
            else:
                label = self.build_label_normalizer()(label)
                for index in indices:
                    cells = {"label": label, **_build_decision_cells(rows[index], label), **traits[index]}
                    changes |= self.decisions.build_changes(rows[index], cells)
            if changes:
                self._history.apply_changes(tab, indices, changes)

    def undo_decision(self, tab: str = "") -> Sequence[int]:
        """Reverts the last decision of `tab`, and returns the indices of its records."""
        with self.corrections.open_transaction():
            return self._history.undo_step(
                tab, {*self.rule_editor.saved_rules.traits, *self.rule_editor.rules.traits}
            )

    def confirm_decisions(self, tab: str = "") -> None:
        """Ties every unconfirmed decision to the image that is now at its path, as one step of `tab`."""
        with self.corrections.open_transaction():
            indices = self.decisions.list_unconfirmed()
            changes: dict[Key, Cells | None] = {}
            for index in indices:
                changes |= self.decisions.build_confirmation(self.results.rows[index])
            if changes:
                self._history.apply_changes(tab, indices, changes)

    def explain_image(self, index: int, facts: Mapping[str, str]) -> Explanation:
        """Explains a record under the current rules. `facts` override those that the run was given."""
        row = self.results.rows[index]
        self.integrity.require_unchanged(row)
        given = merge_facts(row.given or {}, facts)
        # If the page shows only the box, heat maps are relative to the box.
        region = WHOLE_REGION if self.results.boxes_are_crops else self._get_region(row)
        proposal = Proposal(self.results.get_source(row), self.results.get_image_path(row), region)
        with self.rule_editor.compute_lock:
            return explain_proposal(self.rule_editor.model, proposal, given)

    def find_clusters(self, stop: Event) -> None:
        """Sets `clusters`, unless `stop` is set first."""
        rows = self.results.rows[: len(self.results.uncertain_indices)]
        jobs = [
            ExtractionJob.from_box(self.results.get_image_path(row), self._get_region(row).crop_box)
            for row in rows
        ]
        features: dict[int, Features] = {}
        try:
            for index, extracted in enumerate(
                clustering.load_features(jobs, self._model.backbone, self.results.path)
            ):
                if stop.is_set():
                    return
                self.extracted_count = index + 1
                is_classified_image = rows[index].pixel_digest == extracted.pixel_digest
                if extracted.features is not None and (
                    is_classified_image or not self.integrity.is_replaced(rows[index])
                ):
                    features[index] = extracted.features
        except HybridError as error:
            logger.warning("Similar images cannot be clustered: %s", error)
        indices, centre = list(features), self._model.learned.head_parameters.center
        clusters = clustering.cluster_features(np.array(list(features.values())), centre) if indices else []
        self.clusters = [[indices[member] for member in members] for members in clusters]

    def build_label_normalizer(self) -> Callable[[str], str]:
        """Returns a function that spells a label as the rules do, or else as its first correction does."""
        current, saved = LabelMatcher(self.rule_editor.rules), LabelMatcher(self.rule_editor.saved_rules)
        spellings = {make_label_key(label): label for label in reversed(self.corrections.get_labels())}

        @cache
        def normalize_label(label: str) -> str:
            if not label.strip():
                return ""
            return (
                current.find_label(label)
                or saved.find_label(label)
                or to_identifier(spellings.get(make_label_key(label), label))
            )

        return normalize_label

    def get_new_labels(self) -> list[str]:
        """Returns the labels that the saved rules lack, and that `fit` would therefore reject."""
        names, labels = (
            LabelMatcher(self.rule_editor.saved_rules),
            map(self.build_label_normalizer(), self.corrections.get_labels()),
        )
        return sorted({label for label in labels if names.find_label(label) is None})

    def export_labels_csv(self) -> bytes:
        """Returns CSV with every record and its label: the reviewer's, or else the model's."""
        self.corrections.reload_if_changed()
        rows, normalize_label = self.results.rows, self.build_label_normalizer()
        # The journal identifies an unmodified file without reading it, which is slow on a memory card.
        jobs = [
            ExtractionJob(self.results.get_image_path(row), self.results.get_crop_box(row)) for row in rows
        ]
        journaled = clustering.load_cached_features(jobs, self._model.backbone, self.results.path)
        pixel_digests = [each and each.pixel_digest for each in journaled]
        lines = [
            UTF8_BOM,
            format_csv_line(("input", "label", "checked", "status", "answer", "probability", "box")),
        ]
        for index, row in sorted(enumerate(rows), key=lambda pair: pair[1].input):
            decision, answer = self.get_decision(index), normalize_label(row.answer or "")
            # Checking a format-1 record takes a decode, which is too slow for every image of a run.
            needs_check = (
                pixel_digests[index] != row.pixel_digest if row.digest else self.decisions.has_rows(row)
            )
            if needs_check and self.integrity.is_replaced(row):
                lines.append(format_csv_line((row.input, "", "no", "replaced", "", "", "")))
                continue
            label, checked = (normalize_label(decision["label"]), "yes") if decision else (answer, "no")
            probability, box = str(row.probability or ""), " ".join(map(str, row.box or ()))
            lines.append(format_csv_line((row.input, label, checked, row.status, answer, probability, box)))
        return b"".join(lines)

    def _get_network_input(self, row: ResultRow) -> ImageSource:
        path = self.results.get_image_path(row)
        if isinstance(self.proposer, FixedCameraProposer) and self.proposer.blend:
            return path  # the first input of every blend, known without comparing the frames
        return crop_image(path, self._get_region(row).input_boxes[0])

    def _get_region(self, row: ResultRow) -> Region:
        with self._regions_lock:
            if not self._regions:
                records = [(self.results.get_image_path(each), each.box) for each in self.results.rows]
                self._regions = dict(zip(records, restore_regions(self.proposer, records), strict=True))
        return self._regions[self.results.get_image_path(row), row.box]

    def _check_traits(self, label: str, facts: Mapping[str, str]) -> dict[str, str]:
        """Returns a cell for each trait. Raises `HybridError` if the rules exclude them for `label`."""
        rules = self.rule_editor.rules
        class_name = LabelMatcher(rules).find_label(label)
        traits = {trait: facts.get(trait, "") for trait in rules.traits}
        stated = {trait: value for trait, value in traits.items() if value}
        evidence = read_evidence(
            rules, stated | ({class_name: "true"} if class_name and class_name != OOD_LABEL else {})
        )
        if stated and class_name != OOD_LABEL:
            with self.rule_editor.compute_lock:
                for unsat_core in self.rule_editor.model.classifier.engine.program.clashes(evidence).values():
                    raise UsageError(f"{unsat_core}. Change the label, the trait or the rule.")
        return traits


def _build_decision_cells(row: ResultRow, label: str) -> dict[str, str]:
    predicted = row.answer or ""
    return {"decision": "accepted" if label == predicted else "corrected", "predicted": predicted}
