"""Explains a verdict. Every statement is computed by the model that gave the verdict."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hybrid.arrays import Floats
from hybrid.errors import HybridError, UsageError
from hybrid.explanation.activation_maps import ActivationMapper
from hybrid.explanation.counterfactuals import CounterfactualSearch, get_stated_variables
from hybrid.explanation.results import Explanation, NearestClass
from hybrid.io.discovery import PathLike, find_images
from hybrid.io.images import ImageSource
from hybrid.language.evidence import Facts, read_evidence
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.pipeline.model import Model
from hybrid.pipeline.regions.proposer import Proposal, RegionProposer, crop_image
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.verdict import Verdict

__all__ = ["Explanation", "explain"]

logger = logging.getLogger(__name__)

_NEAREST_CLASS_COUNT = 3


def explain(
    model: Model,
    photo: ImageSource,
    given: Facts | None = None,
    frames: PathLike | Iterable[PathLike] | None = None,
    *,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    detections: PathLike | None = None,
    min_confidence: float | None = None,
    box_number: int | None = None,
) -> Explanation:
    """Explains the verdict of one image, or of one of its boxes.

    Args:
        model: The model that gives the verdict.
        photo: A file, a PIL image or an array.
        given: Facts about the image.
        frames: The files or directories of a fixed camera's other frames; by default the directory of
            `photo`. Implies `fixed_camera`, unless `regions` is set.
        regions, fixed_camera, detections, min_confidence: The region proposer; see `Model.with_regions`.
        box_number: Which of the image's boxes to explain, from 1, in the order of `classify`. By default 1.

    Returns:
        The explanation. If the image is unreadable or has no box, it holds only the verdict.

    Raises:
        HybridError: If a fact, a region option or `box_number` is invalid.
    """
    read_evidence(model.rules, given or {})
    model = model.with_regions(regions, fixed_camera, detections, min_confidence)
    if frames is not None and not model.proposer.compares_frames:
        if regions is not None or detections is not None:
            raise UsageError(f"--frames cannot be used with the region proposer {model.proposer.name!r}")
        model = model.with_regions(fixed_camera=True)
    model.log_region_mismatch()
    proposals = _propose_image_regions(model.proposer, photo, frames)
    if box_number is None and len(proposals) > 1:
        logger.info("This image has %s boxes. Explaining the first; --box N selects another.", len(proposals))
    if box_number is not None and not 1 <= box_number <= len(proposals):
        raise UsageError(f"--box must be from 1 to {len(proposals)} for this image, not {box_number}")
    return explain_proposal(model, proposals[(box_number or 1) - 1], given or {})


def explain_proposal(model: Model, proposal: Proposal, given: Facts) -> Explanation:
    """As `explain`, for a region that has been proposed already."""
    features = model.roi_extractor.extract_proposal_features(proposal)
    [verdict] = model.predict_from_features([features], given, full_precision=True)
    if verdict.conflict is None:  # skipped, or not finite
        return Explanation(verdict)
    crop_box = proposal.region.crop_box
    explanation = replace(_build_explanation(model, features, given, verdict), close_up=crop_box)
    try:
        feature_map = model.backbone.compute_feature_map(crop_image(proposal.image, crop_box))
    except HybridError as error:  # a transformer has no feature map; the rest is still valid
        logger.warning(error)
        return explanation
    mapper = ActivationMapper(model)
    return replace(
        explanation, heat=mapper.compute_maps(feature_map, [explanation.subject or "", *mapper.traits])
    )


def _propose_image_regions(
    proposer: RegionProposer, image: ImageSource, frames: PathLike | Iterable[PathLike] | None
) -> list[Proposal]:
    if not proposer.compares_frames:
        return list(proposer.propose_regions([image]))
    if not isinstance(image, str | os.PathLike):
        raise UsageError("a fixed camera's frame must be a file, so that it can be compared with others")
    path = os.fspath(image)
    paths = dict.fromkeys([*find_images(Path(path).parent if frames is None else frames), path])
    return [proposal for proposal in proposer.propose_regions(paths) if proposal.name == path]


def _build_explanation(model: Model, features: ImageFeatures, given: Facts, verdict: Verdict) -> Explanation:
    from hybrid.explanation.attribution import Attribution  # imports torch, which heat maps alone do not need

    rules, classifier = model.rules, model.classifier
    without_facts, with_facts = classifier.run_heads([features], {}), classifier.run_heads([features], given)
    nearest = _find_nearest_classes(
        model, without_facts.evidence.log_class[0], without_facts.network_signals.novelty[0]
    )
    subject = verdict.answer or _select_subject(model, verdict, nearest[0].name)

    attribution = Attribution(classifier.engine.program, without_facts.evidence, with_facts.evidence, subject)
    stated = get_stated_variables(rules, given)
    observed = stated | (set(rules.traits) - model.thresholds.traits_without_heads)
    contributions = attribution.compute_trait_contributions(
        with_facts.network_signals.trait_probabilities[0], observed, stated
    )
    search = CounterfactualSearch(model, features, given, verdict)
    return Explanation(
        verdict,
        subject,
        steps=attribution.compute_steps(),
        seen=tuple(contributions),
        influences=tuple(attribution.compute_influences()),
        rival=attribution.find_runner_up(contributions),
        excluded=tuple(attribution.find_exclusions()),
        nearest=nearest,
        change=search.find_smallest_change(with_facts.evidence, subject),
        question=None if verdict.status == "known" else search.find_best_question(),
    )


def _find_nearest_classes(model: Model, log_class: Floats, novelty: Floats) -> tuple[NearestClass, ...]:
    taxonomy = model.rules.taxonomy
    unfitted = model.thresholds.zero_shot_classes | taxonomy.other_leaves
    indices = [index for index, leaf in enumerate(taxonomy.leaves) if leaf not in unfitted]
    indices.sort(key=lambda index: -log_class[index])
    log_total = np.logaddexp.reduce(log_class[indices])
    return tuple(
        NearestClass(
            taxonomy.leaves[index], float(np.exp(log_class[index] - log_total)), float(novelty[index])
        )
        for index in indices[:_NEAREST_CLASS_COUNT]
    )


def _select_subject(model: Model, verdict: Verdict, nearest_class: str) -> str:
    """Returns `nearest_class` in a rule conflict, and otherwise the most probable named leaf."""
    if not verdict.p or any(reason.code == "rule_conflict" for reason in verdict.reasons):
        return nearest_class
    taxonomy = model.rules.taxonomy
    return max(
        (leaf for leaf in taxonomy.leaves if leaf not in taxonomy.other_leaves), key=verdict.p.__getitem__
    )
