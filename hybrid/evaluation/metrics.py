"""The rates of right, partial, wrong and withheld answers on labelled images."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np

from hybrid.arrays import Floats
from hybrid.datasets.labels import OOD_LABEL, read_labels, read_ood_samples
from hybrid.errors import UsageError
from hybrid.evaluation.evaluation_set import EvaluationSet
from hybrid.evaluation.intervals import Share
from hybrid.io.discovery import PathLike
from hybrid.io.images import Box
from hybrid.language.evidence import Facts, read_evidence
from hybrid.language.taxonomy import Taxonomy
from hybrid.pipeline.model import Model, ensure_model
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.verdict import Verdict

logger = logging.getLogger(__name__)

type AnswerOutcome = Literal["right", "partial", "wrong", "abstained", "unjudged"]
OUTCOMES: tuple[AnswerOutcome, ...] = get_args(AnswerOutcome.__value__)
_CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class EvaluationCase:
    """The outcome for one image, or for one region of it. The field names are output."""

    input: str
    label: str
    answer: str | None
    outcome: AnswerOutcome
    likeliest: str | None
    """The most probable class that can be an answer, whether or not it was."""
    probability: float
    """Of `likeliest`."""
    group: int
    in_fit: bool
    box: Box | None = None


@dataclass(frozen=True)
class CalibrationBin:
    """The cases whose top class had a probability in one interval."""

    probability: float
    right: Share


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `docs/evaluating.md` defines each figure."""

    cases: Sequence[EvaluationCase]
    taxonomy: Taxonomy
    risk: float
    """The error rate that the model was fitted for."""
    grouped_by: str
    unreadable: dict[str, str]

    @property
    def labelled_cases(self) -> list[EvaluationCase]:
        return [case for case in self.cases if case.label != OOD_LABEL]

    @property
    def ood_cases(self) -> list[EvaluationCase]:
        return [case for case in self.cases if case.label == OOD_LABEL]

    @property
    def outcomes(self) -> dict[AnswerOutcome, Share]:
        """The proportion of the labelled cases with each outcome."""
        return count_outcomes(self.labelled_cases)

    @property
    def error_rate(self) -> Share:
        """Wrong answers among the answers that are not `unjudged`, on the labelled cases."""
        return count_outcomes(
            [case for case in self.labelled_cases if case.outcome not in ("abstained", "unjudged")]
        )["wrong"]

    @property
    def name_error_rate(self) -> Share:
        """As `error_rate`, among leaf answers only."""
        leaf_cases = [case for case in self.labelled_cases if case.answer not in self.taxonomy.members]
        return count_outcomes([case for case in leaf_cases if case.outcome in ("right", "wrong")])["wrong"]

    @property
    def cases_by_label(self) -> dict[str, list[EvaluationCase]]:
        """The labelled cases, in the order of the taxonomy."""
        cases: dict[str, list[EvaluationCase]] = {name: [] for name in self.taxonomy.names}
        for case in self.labelled_cases:
            cases[case.label].append(case)
        return {label: members for label, members in cases.items() if members}

    def compute_risk_coverage(self) -> tuple[Floats, Floats, Floats]:
        """Computes the risk-coverage curve of the top probability alone (El-Yaniv and Wiener, 2010).

        Returns:
            Each distinct probability t, descending; the coverage #(p >= t) / N; and the risk
            #(p >= t and wrong) / #(p >= t).
        """
        cases = self._get_leaf_labelled_cases()
        negated, indices = np.unique([-case.probability for case in cases], return_inverse=True)
        accepted = np.bincount(indices).cumsum()
        wrong = np.bincount(indices, [case.likeliest != case.label for case in cases]).cumsum()
        return -negated, accepted / max(len(cases), 1), wrong / accepted

    def compute_calibration_bins(self) -> list[CalibrationBin]:
        """Returns the non-empty bins of a reliability diagram with equal widths (Guo et al., 2017)."""
        bins: list[list[EvaluationCase]] = [[] for _ in range(_CALIBRATION_BIN_COUNT)]
        for case in self._get_leaf_labelled_cases():
            bins[min(int(case.probability * _CALIBRATION_BIN_COUNT), _CALIBRATION_BIN_COUNT - 1)].append(case)
        return [
            CalibrationBin(
                float(np.mean([case.probability for case in cases])),
                _estimate_proportion(cases, [case.likeliest == case.label for case in cases]),
            )
            for cases in bins
            if cases
        ]

    def record(self) -> dict[str, Any]:
        """Returns the evaluation as JSON-serializable data."""

        def summarize_cases(cases: Sequence[EvaluationCase]) -> dict[str, Any]:
            return {
                "photos": len(cases),
                "groups": len({case.group for case in cases}),
                "in_fit": sum(case.in_fit for case in cases),
                **{outcome: asdict(estimate) for outcome, estimate in count_outcomes(cases).items()},
                "answers": dict(Counter(case.answer for case in cases if case.answer).most_common()),
            }

        return {
            **summarize_cases(self.labelled_cases),
            "grouped_by": self.grouped_by,
            "risk": self.risk,
            "error_rate": asdict(self.error_rate),
            "name_error_rate": asdict(self.name_error_rate),
            "strangers": summarize_cases(self.ood_cases) if self.ood_cases else None,
            "classes": {label: summarize_cases(cases) for label, cases in self.cases_by_label.items()},
            "calibration": [asdict(each) for each in self.compute_calibration_bins()],
            "mistakes": [asdict(case) for case in self.cases if case.outcome == "wrong"],
            "unreadable": self.unreadable,
        }

    def plot(self, path: PathLike) -> None:
        """Draws risk against coverage, calibration and confusion into a PNG, SVG or PDF file."""
        from hybrid.evaluation.plots import save_plots

        save_plots(self, path)

    def _get_leaf_labelled_cases(self) -> list[EvaluationCase]:
        return [case for case in self.labelled_cases if case.label not in self.taxonomy.members]


def evaluate(
    photos: PathLike | Iterable[PathLike] = (),
    model: Model | PathLike | None = None,
    *,
    strangers: PathLike | None = None,
    given: Facts | None = None,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    detections: PathLike | None = None,
    min_confidence: float | None = None,
) -> Evaluation:
    """Measures a model on labelled images.

    Args:
        photos: Directories of class directories, or CSV files. Trait labels are not shown to the model.
        model: A model or its directory; by default the bundled one.
        strangers: A directory of out-of-distribution images. Images with an unknown label are added to them.
        given: Facts about every image.
        regions, fixed_camera, detections, min_confidence: The region proposer; see `Model.with_regions`.

    Returns:
        A case for each region, with the label of its image. An image without a region is one abstention.

    Raises:
        HybridError: If no labelled image is readable, or a label, fact or region option is invalid.
    """
    model = ensure_model(model).with_regions(regions, fixed_camera, detections, min_confidence)
    taxonomy = model.rules.taxonomy
    read_evidence(model.rules, given or {})
    labelled = [image for image in read_labels(photos, model.rules, allow_unknown_labels=True) if image.label]
    labelled += read_ood_samples(strangers)
    if not labelled:
        raise UsageError(
            "there is nothing to evaluate on: give images that have class labels, or --strangers"
        )

    dataset = EvaluationSet(model, labelled, keep_empty=True)
    groups = dataset.sample_groups
    if dataset.in_fit.any():
        logger.warning(
            "Warning: %s of these %s images were in the fit. Each is predicted by heads that were trained "
            "without it, but the thresholds were set on them. For figures to report, use other images.",
            *(f"{count:,}" for count in (dataset.in_fit.sum(), len(dataset.images))),
        )
    if groups.dependence_warning:
        logger.warning("Warning: the intervals may be too narrow, because %s.", groups.dependence_warning)
    unnameable = taxonomy.other_leaves | model.thresholds.zero_shot_classes

    def build_case(index: int, verdict: Verdict) -> EvaluationCase:
        image = dataset.images[index]
        assert image.label
        top_class, probability = next(
            (pair for pair in verdict.top.items() if pair[0] not in unnameable), (None, 0.0)
        )
        return EvaluationCase(
            image.path,
            image.label,
            verdict.answer,
            get_outcome(verdict.answer, image.label, taxonomy),
            top_class,
            probability,
            int(groups.ids[index]),
            bool(dataset.in_fit[index]),
            dataset.image_features[index].region.box,
        )

    cases = [build_case(*pair) for pair in enumerate(dataset.compute_verdicts(given or {}))]
    return Evaluation(cases, taxonomy, model.learned.risk, groups.grouping_method, dataset.unreadable)


def get_outcome(answer: str | None, label: str, taxonomy: Taxonomy) -> AnswerOutcome:
    """Compares an answer with a label. It is `unjudged` if the label is too coarse to decide.

    >>> taxonomy = Taxonomy("mammal", {"mammal": ("equid", "cat"), "equid": ("horse", "zebra")})
    >>> [get_outcome(answer, "horse", taxonomy) for answer in ("horse", "equid", "zebra", None)]
    ['right', 'partial', 'wrong', 'abstained']
    >>> get_outcome("horse", "equid", taxonomy), get_outcome("equid", OOD_LABEL, taxonomy)
    ('unjudged', 'unjudged')
    """
    if answer is None:
        return "abstained"
    is_group = answer in taxonomy.members
    if label == OOD_LABEL:
        return "unjudged" if is_group else "wrong"
    if taxonomy.is_a(label, answer):
        return "partial" if is_group else "right"
    return "unjudged" if taxonomy.is_a(answer, label) else "wrong"


def count_outcomes(cases: Sequence[EvaluationCase]) -> dict[AnswerOutcome, Share]:
    """Returns the proportion of `cases` with each outcome, with an interval over sample groups."""
    return {
        outcome: _estimate_proportion(cases, [case.outcome == outcome for case in cases])
        for outcome in OUTCOMES
    }


def _estimate_proportion(cases: Sequence[EvaluationCase], hits: Sequence[bool]) -> Share:
    return Share.from_samples(
        np.array(hits, dtype=bool), np.array([case.group for case in cases], dtype=np.intp)
    )
