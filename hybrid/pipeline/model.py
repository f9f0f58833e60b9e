"""A fitted model: images in, verdicts out."""

from __future__ import annotations  # or `inspect.signature` would evaluate names imported only for mypy

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import batched, repeat
from pathlib import Path
from typing import TYPE_CHECKING, cast

from PIL import Image

from hybrid.errors import UsageError, format_suggestion
from hybrid.io.discovery import PathLike, find_images
from hybrid.io.images import FULL_IMAGE_BOX, Crop, ImageSource, UnreadableImageError, compute_digest
from hybrid.io.paths import get_bundled_path
from hybrid.io.text import normalize_name
from hybrid.language import Rules, ensure_rules
from hybrid.language.acceptance import Thresholds
from hybrid.language.evidence import Facts, read_evidence
from hybrid.perception.encoders.backbone import Backbone, ImageFeatures
from hybrid.pipeline import storage
from hybrid.pipeline.fitted import FittedParameters, RuleCalibration, compute_rules_digest
from hybrid.pipeline.regions.fixed_camera import FixedCameraProposer
from hybrid.pipeline.regions.proposer import RegionProposer
from hybrid.pipeline.regions.registry import RegionChoice, format_region_options, select_proposer
from hybrid.pipeline.regions.roi_features import RoiFeatureExtractor, RoiFeatures, get_region
from hybrid.supervision.certificate import WHOLE_IMAGE, RiskCertificate, describe_regions
from hybrid.verdict import Reason, Verdict
from hybrid.verification import require_verified_rules

if TYPE_CHECKING:
    from hybrid.perception.trait_predictors import TraitFunction, TraitPredictor
    from hybrid.pipeline.classifier import FeatureClassifier

logger = logging.getLogger(__name__)

BATCH_SIZE = 64


class Model:
    """A backbone, the heads fitted on it, a rule file and the thresholds calibrated for that file.

    `load` and `fit` create one. Torch is imported only for the first verdict, so that feature extraction
    overlaps with the import.
    """

    def __init__(
        self,
        fitted: FittedParameters,
        rules: Rules,
        backbone: Backbone,
        calibration: RuleCalibration | None = None,
    ) -> None:
        self.learned, self.rules, self.backbone = fitted, rules, backbone
        self.calibration = calibration or _calibrate_thresholds(fitted, rules)
        self.roi_extractor = RoiFeatureExtractor(backbone)
        self.trait_predictors: Mapping[str, TraitPredictor] = {}
        self._proposer: RegionProposer | None = None
        self._original: Model | None = None  # of a `with_regions` copy, which shares its classifier

    @property
    def thresholds(self) -> Thresholds:
        return self.calibration.thresholds

    @property
    def assurance(self) -> RiskCertificate:
        """Whether the error rate is certified, and what was measured."""
        return self.calibration.certificate

    @property
    def proposer(self) -> RegionProposer:
        """The region proposer of every command: that of `with_regions`, or else that of the fit."""
        self._proposer = self._proposer or select_proposer(self.learned.regions)
        return self._proposer

    @cached_property
    def classifier(self) -> FeatureClassifier:
        if self._original:
            return self._original.classifier
        from hybrid.pipeline.classifier import FeatureClassifier

        self.verify_rules()
        return FeatureClassifier(
            self.learned, self.rules, self.calibration, self.backbone, self.trait_predictors
        )

    def classify(
        self,
        inputs: ImageSource | Iterable[ImageSource],
        given: Facts | None = None,
        fixed_camera: bool = False,
        *,
        regions: RegionChoice = None,
        detections: PathLike | None = None,
        min_confidence: float | None = None,
    ) -> list[Verdict]:
        """Classifies images.

        Args:
            inputs: Files, directories, PIL images or (H, W, 3) arrays.
            given: Facts about every image, as `--given` takes them.
            fixed_camera, regions, detections, min_confidence: See `with_regions`.

        Returns:
            A verdict for each region, in order: by default, one for each image. An input that cannot be
            read has status `error`.

        Raises:
            HybridError: If a fact or a region option is invalid, or the rules fail a check.
        """
        read_evidence(self.rules, given or {})  # rejects an invalid fact before the first image is read
        model = self.with_regions(regions, fixed_camera, detections, min_confidence)
        model.log_region_mismatch()
        return list(model.iter_verdicts(model.extract_features(inputs), given))

    def extract_features(
        self, inputs: ImageSource | Iterable[ImageSource], *, cache: bool = False
    ) -> Iterator[RoiFeatures]:
        """Yields the features of each region that `proposer` finds.

        Args:
            inputs: As for `classify`. Pass a fixed camera's frames together: they are compared.
            cache: Whether to keep the features on disk, by content.
        """
        proposals = self.proposer.propose_regions(_iter_image_sources(inputs))
        return self.roi_extractor.extract_features(proposals, cache)

    def predict_from_features(
        self,
        image_features: Sequence[ImageFeatures],
        given: Facts | Sequence[Facts] | None = None,
        full_precision: bool = False,
    ) -> list[Verdict]:
        """Returns a verdict for each item of one batch.

        Args:
            image_features: From `extract_features`.
            given: Facts for all items, or for each.
            full_precision: Whether to add `p`, and leave numbers unrounded.

        Raises:
            UsageError: If the model was fitted with `--fixed-camera`, and the features are not blended.
        """
        facts = [each for _, each in _pair_with_facts(image_features, given)]
        verdicts = [_build_skipped_verdict(each) for each in image_features]
        if indices := [index for index, verdict in enumerate(verdicts) if verdict is None]:
            batch = [image_features[index] for index in indices]
            needs_blend = self.learned.regions == FixedCameraProposer.name
            if needs_blend and not all(get_region(each).is_blended for each in batch):
                raise UsageError(
                    "this model was fitted with --fixed-camera, and needs whole frames to compare"
                )
            predicted = self.classifier.compute_verdicts(
                batch, [facts[index] for index in indices], full_precision
            )
            for index, each, verdict in zip(indices, batch, predicted, strict=True):
                verdicts[index], verdict.given = verdict, dict(facts[index]) or None
                verdict.taken = each.capture_time.isoformat(" ") if each.capture_time else None
        results = cast("list[Verdict]", verdicts)
        for verdict, each in zip(results, image_features, strict=True):
            verdict.box = list(box) if (box := get_region(each).box) else None
        return results

    def iter_verdicts(
        self, image_features: Iterable[ImageFeatures], given: Facts | Iterable[Facts] | None = None
    ) -> Iterator[Verdict]:
        """The classification loop: `predict_from_features` over a stream, with each image's digests added.

        Batches start at multiples of `BATCH_SIZE`, so a resumed run rounds as an uninterrupted one does.
        """
        hash_file = lru_cache(maxsize=1)(compute_digest)  # the regions of one image are adjacent
        for pairs in batched(_pair_with_facts(image_features, given), BATCH_SIZE, strict=False):
            batch, facts = zip(*pairs, strict=True)
            for each, verdict in zip(batch, self.predict_from_features(batch, facts), strict=True):
                verdict.digest, verdict.pixel_digest = each.digest or None, each.pixel_digest or None
                if each.digest and get_region(each).input_boxes[0] != FULL_IMAGE_BOX:
                    # The backbone's digest includes the box. An image in memory has no file to hash.
                    with suppress(UnreadableImageError):
                        verdict.digest = hash_file(each.name)
                yield verdict

    def with_regions(
        self,
        regions: RegionChoice = None,
        fixed_camera: bool = False,
        detections: PathLike | None = None,
        min_confidence: float | None = None,
    ) -> Model:
        """Returns this model with another `proposer`, or itself if no argument is set.

        Args:
            regions: The name of a registered `RegionProposer`, or an instance of any.
            fixed_camera: Crop each frame to what changed. A model that was fitted so always does.
            detections: A MegaDetector file. Each animal in it gets a verdict.
            min_confidence: The lowest confidence of a box in `detections` that is used.

        Raises:
            UsageError: If the name is unknown, or the arguments contradict each other or the fit.
        """
        if regions is None and detections is None and min_confidence is None and not fixed_camera:
            return self
        model = copy(self)
        model._original = self._original or self
        model._proposer = select_proposer(
            self.learned.regions, regions, fixed_camera, detections, min_confidence
        )
        return model

    def with_rules(self, rules: Rules | PathLike) -> Model:
        """Returns this model with thresholds recalibrated for `rules`, which are verified on first use."""
        self._require_no_trait_predictors("with_rules")
        rules = ensure_rules(rules)
        calibration = self.calibration if _have_equal_digests(rules, self.rules) else None
        model = Model(self.learned, rules, self.backbone, calibration)
        model._proposer = self._proposer
        return model

    def with_trait_predictor(self, trait: str, function: TraitFunction) -> Model:
        """Returns this model with `trait` read by `function`, and without a certificate.

        Args:
            trait: A trait of the rules. Its fitted head, if it has one, is no longer used.
            function: Takes one region's `ImageFeatures`, which has `features` and `read_image()`.
                Returns the probability of a Boolean trait, or a mapping from each value to its probability.

        Raises:
            UsageError: If the rules have no such trait.
        """
        from hybrid.perception.trait_predictors import FunctionTraitPredictor

        spellings = {normalize_name(name): name for name in self.rules.traits}
        if (name := spellings.get(normalize_name(trait))) is None:
            hint = format_suggestion(trait, self.rules.traits)
            raise UsageError(f"{trait!r} is not a trait of {self.rules.path or 'the rules'}{hint}")
        calibration = replace(
            self.calibration,
            thresholds=replace(
                self.thresholds, traits_without_heads=self.thresholds.traits_without_heads - {name}
            ),
            certificate=self.assurance.withdraw_certification(
                f"the model was calibrated without this predictor of {name}"
            ),
        )
        model = Model(self.learned, self.rules, self.backbone, calibration)
        model.roi_extractor = RoiFeatureExtractor(self.backbone, keep_pixels=True)
        predictor = FunctionTraitPredictor(name, self.rules.traits[name], function)
        model.trait_predictors, model._proposer = {**self.trait_predictors, name: predictor}, self._proposer
        return model

    def log_region_mismatch(self) -> None:
        """Warns if `proposer` is not that of the fit, and the model expects crops or has a certificate."""
        fitted_name, name = self.learned.regions, self.proposer.name
        if name == fitted_name:
            return
        if fitted_name != WHOLE_IMAGE:
            logger.warning(
                "This model was fitted on %s (%s), but this run classifies %s. "
                "Its measured error rate and its certificate do not apply.",
                describe_regions(fitted_name),
                format_region_options(fitted_name)[0],
                describe_regions(name),
            )
        elif self.assurance.certified:
            cause = self.assurance.restrict_to_run(name, has_facts=False).why_not
            logger.warning("The model's certificate does not apply: %s.", cause)

    def verify_rules(self) -> None:
        """Raises `HybridError` if the rules fail a check under this model's thresholds."""
        require_verified_rules(self.rules, self.thresholds)

    def save(self, directory: PathLike) -> None:
        """Writes the model and its card to `directory`, atomically."""
        from hybrid.pipeline.model_card import render_model_card

        self._require_no_trait_predictors("save")
        card = render_model_card(self)
        storage.save_model(Path(directory), self.learned, self.rules, self.calibration, card)

    def _require_no_trait_predictors(self, method: str) -> None:
        if self.trait_predictors:
            raise UsageError(
                f"{method} would drop the predictor of {', '.join(self.trait_predictors)}; "
                "call it before with_trait_predictor"
            )


def load(
    folder: PathLike | None = None,
    rules: Rules | PathLike | None = None,
    backbone: PathLike | None = None,
    device: str | None = None,
) -> Model:
    """Opens a model.

    Args:
        folder: The model's directory; by default the bundled `mammals`.
        rules: Rules that replace the model's own.
        backbone: A directory with the backbone's weights, in place of the hub.
        device: A torch device to run the backbone on.

    Raises:
        HybridError: If the directory holds no valid model, or the rules are invalid.
    """
    fitted, model_rules, calibration = storage.load_model(
        get_bundled_path("models", "mammals") if folder is None else Path(folder)
    )
    if rules is not None:
        rules = ensure_rules(rules)
        model_rules, calibration = rules, calibration if _have_equal_digests(rules, model_rules) else None
    model = Model(fitted, model_rules, Backbone(fitted.backbone, backbone, device), calibration)
    if calibration is None:
        from hybrid.pipeline.model_card import describe_recalibration

        logger.info("\n".join(describe_recalibration(model)))
    return model


def ensure_model(model: Model | PathLike | None) -> Model:
    """Returns `model`, loaded first if it is a directory or None."""
    return model if isinstance(model, Model) else load(model)


def get_model_thresholds(model: Model | PathLike, rules: Rules) -> Thresholds:
    """Returns the thresholds that `model` would use with `rules`."""
    return ensure_model(model).with_rules(rules).thresholds


def _have_equal_digests(rules: Rules, other: Rules) -> bool:
    return compute_rules_digest(rules) == compute_rules_digest(other)


def _calibrate_thresholds(fitted: FittedParameters, rules: Rules) -> RuleCalibration:
    from hybrid.pipeline.thresholds import calibrate_thresholds

    return calibrate_thresholds(fitted, rules)


def _pair_with_facts(
    image_features: Iterable[ImageFeatures], given: Facts | Iterable[Facts] | None
) -> Iterator[tuple[ImageFeatures, Facts]]:
    if given is None or isinstance(given, Mapping):
        return zip(image_features, repeat(given or {}))
    return zip(image_features, given, strict=True)


def _build_skipped_verdict(image_features: ImageFeatures) -> Verdict | None:
    """Returns the verdict of an image that is unreadable or has no region, and None for any other."""
    if isinstance(image_features, RoiFeatures) and (message := image_features.empty_message) is not None:
        return Verdict(image_features.name, "unknown", reasons=[Reason("nothing_detected", message)])
    if image_features.features is None:
        return Verdict.from_read_error(image_features.name, image_features.error or "")
    return None


def _iter_image_sources(inputs: ImageSource | Iterable[ImageSource]) -> Iterator[ImageSource]:
    is_single = (
        isinstance(inputs, str | bytes | os.PathLike | Image.Image | Crop) or getattr(inputs, "ndim", 4) < 4
    )
    for source in cast("Iterable[ImageSource]", [inputs] if is_single else inputs):
        yield from find_images(source) if isinstance(source, str | os.PathLike) else [source]
