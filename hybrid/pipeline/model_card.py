"""Describes a model in text: its model card, and the summary that `fit` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hybrid.perception.label_schema import map_classes_to_leaves
from hybrid.pipeline.confusable_classes import describe_conditioning
from hybrid.supervision.certificate import WHOLE_IMAGE

if TYPE_CHECKING:
    from hybrid.pipeline.model import Model

_MAX_DISPLAYED_CLASSES = 5


def describe_recalibration(model: Model) -> Iterator[str]:
    """Yields the lines to show when thresholds were calibrated at load time."""
    action = f"The thresholds were set anew for {model.rules.path}."
    if model.learned.rules_digest is None:
        action = "The model was converted from format 1, so the figures in its README.md no longer apply."
    yield f"{action} {model.assurance}"
    yield from _describe_unused_names(model)


def summarize_model(model: Model) -> Iterator[str]:
    """Yields paragraphs on the training data and the held-out results."""
    noun = "images" if model.learned.regions == WHOLE_IMAGE else "regions"
    metrics, certificate, thresholds = model.learned.findings, model.assurance, model.thresholds
    yield (
        f"Fitted {len(model.learned.label_schema.classes)} classes and {len(metrics['traits'])} traits on "
        f"{sum(metrics['photos'].values()):,} {noun} and {metrics['strangers']:,} strangers, "
        f"grouped by {metrics['grouped_by']}."
    )
    yield str(certificate)
    yield from _describe_class_errors(model)
    if metrics["duplicates"]:
        yield f"Left out as exact copies of other images: {metrics['duplicates']:,}."
    if metrics["suspect_labels"]:
        yield (
            f"Suspect labels: {metrics['suspect_labels']:,}. The heads were not trained on them, but they "
            "count in the figures above, so correct them and fit again. `hybrid audit` lists doubtful labels."
        )
    if certificate.left_out_named is not None:
        group_fraction = certificate.left_out_placed
        yield (
            f"Of the images of a class left out of the fit, {certificate.left_out_named:.1%} got a class name"
            + (
                "."
                if group_fraction is None
                else f", and {group_fraction:.1%} of those that have a group got a true one."
            )
            + " No guarantee covers such images."
        )
    yield (
        f"A class is named from a probability of {thresholds.confidence:g}, up to a novelty of "
        f"{thresholds.novelty:g}; a group from a probability of {thresholds.group_confidence:g}."
    )
    yield from describe_conditioning(
        metrics["conditioning"], model.rules.taxonomy, model.learned.label_schema.derived_labels
    )
    yield from _describe_unused_names(model)


def render_model_card(model: Model) -> str:
    fitted = model.learned
    lines = [f"# Model card: {model.rules.taxonomy.root}", ""]
    lines += [f"The backbone is `{fitted.backbone.name}`, frozen.", ""]
    for paragraph in summarize_model(model):
        lines += [paragraph, ""]
    lines += [
        "## Images",
        "",
        ", ".join(f"{name} {n:,}" for name, n in fitted.findings["photos"].items()),
        "",
    ]
    return "\n".join([*lines, *_format_class_table(model), *_format_trait_table(model)])


def _describe_class_errors(model: Model) -> Iterator[str]:
    certificate = model.assurance
    above_risk = sorted(
        (item for item in certificate.by_class.items() if item[1].wrong > certificate.risk * item[1].answers),
        key=lambda item: -item[1].wrong / item[1].answers,
    )
    if above_risk:
        counts = ", ".join(
            f"{name} {each.wrong} of {each.answers}" for name, each in above_risk[:_MAX_DISPLAYED_CLASSES]
        )
        yield f"The risk is a mean over classes. The classes with most wrong answers above it: {counts}."
    if raised := model.thresholds.class_confidences:
        listed = ", ".join(f"{name} {threshold:g}" for name, threshold in raised.items())
        yield f"Higher thresholds, because another class is often mistaken for these: {listed}."


def _format_class_table(model: Model) -> Iterator[str]:
    if by_class := model.assurance.by_class:
        yield "## Errors by true class\n"
        yield "| class | held-out images | answers | wrong | error rate |"
        yield "|---|---|---|---|---|"
        for name, each in by_class.items():
            rate = f"{each.wrong / each.answers:.1%}" if each.answers else "–"
            yield f"| {name} | {each.images:,} | {each.answers:,} | {each.wrong:,} | {rate} |"
        yield ""


def _format_trait_table(model: Model) -> Iterator[str]:
    if not (traits := model.learned.findings["traits"]):
        return
    yield "## Traits\n"
    yield "Where an image had no trait labels, they were derived from its class by the rules, so they"
    yield "are model-labelled. Accuracy is balanced; a dash means that too few classes have the trait."
    exponent = float(model.learned.calibration_parameters.trait_power)
    yield f"Each head's likelihood has the exponent {exponent:.2f}.\n"
    yield "| trait | accuracy, held-out images | accuracy, left-out classes |"
    yield "|---|---|---|"
    for trait, accuracy in traits.items():
        cells = (
            "–" if value is None else f"{value:.0%}" for value in (accuracy["held_out"], accuracy["left_out"])
        )
        yield f"| {trait} | {' | '.join(cells)} |"
    yield ""


def _describe_unused_names(model: Model) -> Iterator[str]:
    thresholds, disabled_heads = model.thresholds, model.calibration.disabled_heads
    classes = model.learned.label_schema.classes
    leaves = map_classes_to_leaves(classes, model.rules.taxonomy)
    if missing := [name for name, leaf in zip(classes, leaves, strict=True) if not leaf]:
        yield f"Fitted, but no class of these rules, so treated as strangers: {', '.join(missing)}."
    if zero_shot := [leaf for leaf in model.rules.taxonomy.leaves if leaf in thresholds.zero_shot_classes]:
        yield f"Known by description alone, and never named: {', '.join(zero_shot)}."
    for trait, cause in disabled_heads.items():
        yield f"The head for {trait} is not used, because {cause}."
    if without_heads := sorted(thresholds.traits_without_heads - set(disabled_heads)):
        yield f"Not read from images, for lack of a head: {', '.join(without_heads)}."
