"""Formats an explanation as plain-language sentences, for the terminal and the review page."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import PurePath
from typing import NamedTuple, TextIO

import numpy as np
from rich.console import Console
from rich.text import Text

from hybrid.arrays import Floats
from hybrid.explanation.results import (
    Counterfactual,
    Explanation,
    Question,
    StatementInfluence,
    TraitContribution,
)
from hybrid.io.images import FULL_IMAGE_BOX
from hybrid.language.statements import BOOLEAN, Rules
from hybrid.reporting.terminal import escape_control_characters, format_percent
from hybrid.reporting.verdict_text import format_headline, format_name, format_reason
from hybrid.verdict import Citation

_MAX_DISPLAYED_STATEMENTS = 4
_MIN_ATTRIBUTION_PROBABILITY = 0.05  # attribution is omitted for a less probable subject
_CONFIDENT_TRAIT_PROBABILITY = 0.8
_OOD_NOVELTY_THRESHOLD = 0.97
_MIN_LOG_ODDS_EFFECT = math.log(1.1)
_GRID_CELL_NAMES = (
    ("top left", "top", "top right"),
    ("left", "centre", "right"),
    ("bottom left", "bottom", "bottom right"),
)
_MAX_LINE_WIDTH = 100


class Line(NamedTuple):
    """One paragraph of a section."""

    text: str
    is_quoted: bool = False
    """Whether it is a statement of the rule file, cited for the sentence before it."""


def build_sections(explanation: Explanation, rules: Rules) -> dict[str, list[Line]]:
    """Builds the text of an explanation.

    Args:
        explanation: The result to describe.
        rules: The rules under which it was computed.

    Returns:
        The lines of each non-empty section, by heading, in display order.
    """
    builder = _SectionBuilder(explanation, rules)
    is_partial = explanation.verdict.status == "partial"
    runner_up, subject = explanation.rival, format_name(explanation.subject)
    comparison_prefix = "Why not" if explanation.verdict.answer else f"{subject[:1].upper()}{subject[1:]} or"
    sections = {
        "Why no class is named" if is_partial else "Why there is no answer": builder.describe_rejections(),
        "Ruled out": builder.describe_exclusions(),
        "What would settle it": builder.describe_question(),
        "What was seen": builder.describe_observations(),
        "What mattered": builder.describe_attribution(),
        f"{comparison_prefix} {builder.format_leaf(runner_up.name)}"
        if runner_up
        else "": builder.describe_runner_up(),
        "What would change the verdict": builder.describe_smallest_change(),
    }
    lines = {
        heading: [Line(line) if isinstance(line, str) else line for line in section]
        for heading, section in sections.items()
    }
    return {heading: section for heading, section in lines.items() if section}


def write_explanation(explanation: Explanation, stream: TextIO, rules: Rules) -> None:
    """Writes the verdict and the sections of `build_sections`, with wrapped lines.

    Args:
        explanation: The result to describe.
        stream: The destination.
        rules: The rules under which it was computed.
    """
    verdict, console = explanation.verdict, Console(file=stream, soft_wrap=True)
    probability_text = "" if verdict.probability is None else f", {format_percent(verdict.probability)}"
    console.print(
        Text.assemble(
            f"{escape_control_characters(verdict.input)}: ",
            (format_headline(verdict), "bold"),
            probability_text,
        )
    )
    width = min(console.width, _MAX_LINE_WIDTH) if console.is_terminal else _MAX_LINE_WIDTH
    sections = build_sections(explanation, rules)
    for heading, lines in sections.items():
        console.print(Text(f"\n{heading}", "bold"))
        for text, is_quoted in lines:
            wrapped = textwrap.fill(
                escape_control_characters(text),
                width,
                break_on_hyphens=False,
                initial_indent=" " * (2 + 4 * is_quoted),
                subsequent_indent=" " * (2 + 6 * is_quoted),
            )
            console.print(Text(wrapped, "cyan" if is_quoted else ""))
    if any(line.is_quoted for lines in sections.values() for line in lines):
        console.print(Text(f"\nThe rules are in {escape_control_characters(rules.path)}.", "dim"))


class _SectionBuilder:
    """Each `describe_*` method yields the lines of one section."""

    def __init__(self, explanation: Explanation, rules: Rules) -> None:
        self._explanation, self._verdict, self._rules = explanation, explanation.verdict, rules
        self._subject = format_name(explanation.subject or "")
        steps = explanation.steps
        self._has_attribution = bool(steps and max(steps.traits, steps.given) >= _MIN_ATTRIBUTION_PROBABILITY)

    def format_leaf(self, leaf: str) -> str:
        """Returns the display name of `leaf`: `other_felid` becomes `another felid`."""
        taxonomy = self._rules.taxonomy
        return (
            f"another {format_name(taxonomy.lineage[leaf][-2])}"
            if leaf in taxonomy.other_leaves
            else format_name(leaf)
        )

    def describe_rejections(self) -> Iterator[str]:
        reasons, explanation = self._verdict.reasons, self._explanation
        # After a conflict, the other reasons refer to an arbitrary remaining class.
        conflicts = [reason for reason in reasons if reason.code in ("rule_conflict", "guard")]
        is_excluded = any(exclusion.name == explanation.subject for exclusion in explanation.excluded)
        if is_excluded and explanation.steps and not conflicts:
            yield (
                f"By its look it is {self._subject} ({format_percent(explanation.steps.look)}), "
                "but that is ruled out."
            )
        for reason in conflicts if is_excluded and conflicts else reasons:
            yield format_reason(reason, include_margin=True)
        if reasons and explanation.nearest:
            classes = (
                f"{format_name(neighbor.name)} (novelty {neighbor.novelty:.3f})"
                for neighbor in explanation.nearest
            )
            yield f"By look alone, the nearest known classes are {_join_items(classes)}."

    def describe_exclusions(self) -> Iterator[str | Line]:
        names_by_core = defaultdict(list)
        for exclusion in self._explanation.excluded:
            names_by_core[exclusion.facts, tuple(map(_format_citation, exclusion.rules))].append(
                exclusion.name
            )
        for (facts, citations), names in names_by_core.items():
            given = f", given {_join_items(f'`{fact}`' for fact in facts)}" if facts else ""
            yield f"It cannot be {_join_items(map(self.format_leaf, names), 'or')}{given}:"
            yield from citations

    def describe_question(self) -> Iterator[str]:
        if not (question := self._explanation.question):
            return
        if not question.settles:
            yield "No single fact would bring an answer any closer. The one that would tell most:"
        yield self._format_question(question)
        if question.settles:
            yield from (
                f"With {_format_given_options(outcome.facts)}: {_format_counterfactual(outcome)}."
                for outcome in question.outcomes
            )

    def describe_observations(self) -> Iterator[str]:
        explanation = self._explanation
        predicted = sorted(
            (contribution for contribution in explanation.seen if not contribution.given),
            key=lambda contribution: -contribution.seen,
        )
        confident = [
            contribution for contribution in predicted if contribution.seen >= _CONFIDENT_TRAIT_PROBABILITY
        ]
        if given := [contribution for contribution in explanation.seen if contribution.given]:
            yield f"You gave: {_join_items(map(_format_trait_with_probability, given))}."
        if present := [contribution for contribution in confident if contribution.value is not False]:
            traits = _join_items(map(_format_trait_with_probability, present))
            yield f"The network infers, whether in view or not: {traits}."
        if uncertain := predicted[len(confident) :]:
            yield f"It is unsure of: {_join_items(map(_format_uncertain_trait, uncertain))}."
        if absent := [
            format_name(contribution.trait) for contribution in confident if contribution.value is False
        ]:
            yield f"It finds none of: {', '.join(absent)}."
        if predicted and explanation.nearest[0].novelty > _OOD_NOVELTY_THRESHOLD:
            yield "On a photo unlike those that it was fitted on, these readings are often wrong."
        heatmap = explanation.heat.get(explanation.subject or "")
        if self._has_attribution and heatmap is not None and heatmap.max() > 0:
            region_name = "picture" if explanation.close_up == FULL_IMAGE_BOX else "close-up"
            location = _describe_peak_location(heatmap)
            yield f"The look of {self._subject} was strongest at the {location} of the {region_name}."

    def describe_attribution(self) -> Iterator[str | Line]:
        explanation, steps = self._explanation, self._explanation.steps
        if not (steps and self._has_attribution):
            return
        prior, after_class_head, after_traits, after_facts = map(format_percent, astuple(steps))
        step_texts = [f"The overall look takes that to {after_class_head}"]
        step_texts += [f"the traits that were read to {after_traits}"] * any(
            not contribution.given for contribution in explanation.seen
        )
        step_texts += [f"your facts to {after_facts}"] * (after_facts != after_traits)
        yield f"Before looking, {self._subject} has {prior}. {_join_items(step_texts)}."
        if strongest := [
            contribution
            for contribution in explanation.seen[:3]
            if abs(contribution.effect) >= _MIN_LOG_ODDS_EFFECT
        ]:
            odds = map(_format_trait_with_effect, strongest)
            yield f"The traits that moved its odds most: {_join_items(odds)}."
        for influence in explanation.influences[:_MAX_DISPLAYED_STATEMENTS]:
            yield self._describe_influence(influence)
            yield _format_citation(influence.statement)
        if (omitted_count := len(explanation.influences) - _MAX_DISPLAYED_STATEMENTS) > 0:
            phrase = "statement has" if omitted_count == 1 else "statements have"
            yield f"{omitted_count} more {phrase} less effect."

    def describe_runner_up(self) -> Iterator[str]:
        if not (self._has_attribution and (runner_up := self._explanation.rival)):
            return
        effects = {
            "the overall look": runner_up.look,
            "the traits": runner_up.traits,
            "the priors": runner_up.prior,
        }
        ranked = sorted(effects.items(), key=lambda item: -abs(item[1]))
        factor_texts = [
            f"{_format_odds_factor(effect)} from {name}"
            for name, effect in ranked
            if abs(effect) >= _MIN_LOG_ODDS_EFFECT
        ]
        total = sum(effects.values())
        odds = f"{_format_ratio(total)} to 1" if total >= 0 else f"1 to {_format_ratio(-total)}"
        sources = f": {_join_items(factor_texts)}" if factor_texts else ""
        yield (
            f"Its rival, {self.format_leaf(runner_up.name)}, has {format_percent(runner_up.probability)}. "
            f"The odds of {self._subject} over it are {odds}{sources}."
        )
        if (strongest := runner_up.telling) and strongest.effect >= _MIN_LOG_ODDS_EFFECT:
            yield f"The trait that tells most against it: {_format_trait_with_effect(strongest)}."

    def describe_smallest_change(self) -> Iterator[str]:
        if self._explanation.subject is None:
            return
        if change := self._explanation.change:
            yield (
                f"Of the changes of evidence tried, the smallest is {_format_given_options(change.facts)}. "
                f"It gives: {_format_counterfactual(change)}."
            )
        elif self._rules.traits or self._rules.contexts:
            yield "No one fact about a trait or a context would."
        if (condition := self._verdict.condition) is not None and self._verdict.top:
            yield (
                f"The condition number is {condition:.1f}: a change of 1% in the photo's features "
                f"could move the odds of the likeliest class by about {_format_odds_factor(condition / 100)}."
            )

    def _describe_influence(self, influence: StatementInfluence) -> str:
        effect = influence.statement.effect
        if effect is None or influence.without is None:
            return f"Without this {influence.kind}, {self._subject} would not be certain:"
        verb = "raises" if effect > 0 else "lowers"
        return (
            f"This {influence.kind} {verb} its odds ({_format_odds_factor(effect)}); "
            f"without it, {format_percent(influence.without)}:"
        )

    def _format_question(self, question: Question) -> str:
        name, is_trait = format_name(question.name), question.name in self._rules.traits
        values = (self._rules.traits if is_trait else self._rules.contexts)[question.name]
        if values != BOOLEAN:
            options = _join_items(map(format_name, values), "or")
            return f"What is {'its' if is_trait else 'the'} {name}: {options}?"
        # Only a plural noun is certain to be grammatical here: a trait may be `shaggy` or `armour`.
        return (
            f"Does it have {name}?" if is_trait and name.endswith("s") else f"{name.capitalize()}: yes or no?"
        )


def _format_citation(citation: Citation) -> Line:
    location = f"{PurePath(citation.file).name}:{citation.line}"
    label = "" if citation.rule.endswith((f" {citation.line}", f":{citation.line}")) else f"{citation.rule}: "
    return Line(f"{location}  {label}{citation.text}", is_quoted=True)


def _format_trait(contribution: TraitContribution) -> str:
    if isinstance(contribution.value, bool):
        return f"{'' if contribution.value else 'no '}{format_name(contribution.trait)}"
    return f"{format_name(contribution.value)} {format_name(contribution.trait)}"


def _format_trait_with_probability(contribution: TraitContribution) -> str:
    return (
        _format_trait(contribution)
        if contribution.given and contribution.seen == 1
        else f"{_format_trait(contribution)} ({format_percent(contribution.seen)})"
    )


def _format_trait_with_effect(contribution: TraitContribution) -> str:
    return f"{_format_trait(contribution)} ({_format_odds_factor(contribution.effect)})"


def _format_uncertain_trait(contribution: TraitContribution) -> str:
    if contribution.value is False:
        return f"{format_name(contribution.trait)} ({format_percent(1 - contribution.seen)})"
    return _format_trait_with_probability(contribution)


def _format_given_options(facts: Mapping[str, str]) -> str:
    return " ".join(f"--given {name}={value}" for name, value in facts.items())


def _format_counterfactual(counterfactual: Counterfactual) -> str:
    return format_headline(counterfactual) + (
        "" if counterfactual.probability is None else f" ({format_percent(counterfactual.probability)})"
    )


def _format_odds_factor(effect: float) -> str:
    """Formats the log-odds `effect` as a multiplicative factor.

    >>> _format_odds_factor(math.log(2)), _format_odds_factor(-math.log(1234)), _format_odds_factor(-math.inf)
    ('×2', '÷1,200', 'rules it out')
    """
    if math.isinf(effect):
        return "settles it" if effect > 0 else "rules it out"
    return f"{'×' if effect >= 0 else '÷'}{_format_ratio(abs(effect))}"


def _format_ratio(log_ratio: float) -> str:
    if log_ratio > math.log(1e7):
        return f"10^{log_ratio / math.log(10):.0f}"
    return f"{float(f'{math.exp(log_ratio):.2g}'):,.8g}"


def _describe_peak_location(heatmap: Floats) -> str:
    """Returns the name of the cell in a 3 × 3 grid that contains the maximum of `heatmap`."""
    row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
    height, width = heatmap.shape
    return _GRID_CELL_NAMES[int(3 * (row + 0.5) / height)][int(3 * (column + 0.5) / width)]


def _join_items(items: Iterable[str], conjunction: str = "and") -> str:
    parts: Sequence[str] = list(items)
    return f" {conjunction} ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
