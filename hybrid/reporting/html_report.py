"""Renders a run as one self-contained HTML file, without scripts or network requests."""

from __future__ import annotations  # or `inspect.signature` would evaluate `Model`

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from jinja2 import Environment, PackageLoader, StrictUndefined

from hybrid.errors import HybridError, UsageError
from hybrid.explanation.activation_maps import ActivationMapper
from hybrid.io.cpu import CPU_COUNT
from hybrid.io.discovery import PathLike
from hybrid.io.images import Box, Crop, read_image
from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import write_atomically
from hybrid.pipeline.regions.detections import DetectionProposer
from hybrid.pipeline.regions.proposer import WholeImageProposer, restore_regions
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.reporting.heatmaps import render_overlay, to_data_url
from hybrid.reporting.records import escape_surrogates
from hybrid.reporting.terminal import format_percent
from hybrid.reporting.verdict_text import format_headline, format_name, format_reason
from hybrid.verdict import Status, Verdict

if TYPE_CHECKING:
    from hybrid.pipeline.model import Model

logger = logging.getLogger(__name__)

MAX_DISPLAYED_IMAGES = 10_000
"""A report counts every verdict, and shows this many."""
MAX_HEATMAPS = 300
"""Each costs a second pass of the network."""
EXPANDED_CARD_COUNT = 12
"""The cards of a section that are large and not collapsed. In a small run, all cards are large."""
_SMALL_RUN_SIZE = 500
_LARGE_THUMBNAIL, _SMALL_THUMBNAIL = (280, 65), (144, 45)  # pixels and quality
_SIGNATURE = b'<!doctype html>\n<meta name="generator" content="hybrid report">'
_STATUS_ORDER: Sequence[Status] = ("unknown", "partial", "known", "error")


@dataclass
class Card:
    verdict: Verdict
    is_large: bool
    subject: str | None
    """The class of its heat map, if it has one."""
    image_url: str | None = None
    heatmap_url: str | None = None


class Section(NamedTuple):
    title: str
    status: Status
    total: int
    cards: list[Card]


class HtmlReport:
    """Collects verdicts in a `with` block, and saves them at its end. An invalid `path` raises at once."""

    def __init__(self, model: Model, path: PathLike) -> None:
        self._model, self.path = model, Path(path)
        self._check_destination()

    def __enter__(self) -> Self:
        self._records: list[tuple[str, Box | None]] = []
        self._sections: dict[tuple[Status, str], list[Verdict]] = defaultdict(list)
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is None:
            self._save_page()
            logger.info("Wrote %s.", self.path)

    def add_verdict(self, verdict: Verdict) -> None:
        self._records.append(_get_record_key(verdict))
        is_empty = any(reason.code == "nothing_detected" for reason in verdict.reasons)
        title = "nothing detected" if is_empty else format_headline(verdict)
        self._sections[verdict.status, title].append(replace(verdict, traits={}, p=None))

    def _save_page(self) -> None:
        sections = self._build_sections()
        mapper, proposer = ActivationMapper(self._model), self._model.proposer
        cards = [card for section in sections for card in section.cards]
        regions = dict(zip(self._records, restore_regions(proposer, self._records), strict=True))

        def render_card(card: Card) -> None:
            crop_box = regions[_get_record_key(card.verdict)].crop_box
            self._render_images(card, Crop(card.verdict.input, crop_box), mapper)

        with ThreadPoolExecutor(CPU_COUNT) as executor:
            list(executor.map(render_card, cards))
        statuses: Counter[Status] = Counter()
        for section in sections:
            statuses[section.status] += section.total

        environment = Environment(
            loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        environment.filters |= {
            "format_percent": format_percent,
            "escape_surrogates": escape_surrogates,
            "format_reason": format_reason,
            "format_name": format_name,
        }
        environment.filters |= {"count": "{:,}".format, "base": lambda name: Path(name).name}
        verdicts = [verdict for members in self._sections.values() for verdict in members]
        proposer_name = proposer.name
        if isinstance(proposer, WholeImageProposer) and any(verdict.box for verdict in verdicts):
            proposer_name = DetectionProposer.name  # `write_report` does not need the detector's file
        certificate = self._model.assurance.restrict_to_run(
            proposer_name, has_facts=any(verdict.given for verdict in verdicts)
        )
        page = environment.get_template("report.html").render(
            model=self._model,
            certificate=certificate,
            sections=sections,
            statuses=statuses,
            cards=cards,
            in_view=EXPANDED_CARD_COUNT,
        )
        self._check_destination()
        write_atomically(self.path, page.encode(errors="replace"))

    def _build_sections(self) -> list[Section]:
        """Orders abstentions first, then answers by frequency; within a section, by ascending probability."""
        ranked = sorted(
            self._sections.items(), key=lambda item: (_STATUS_ORDER.index(item[0][0]), -len(item[1]))
        )
        sizes = [len(verdicts) for _, verdicts in ranked]
        # A verdict without a named class in `top` has no subject for a heat map.
        subject_counts = [sum(map(bool, map(self._get_subject, verdicts))) for _, verdicts in ranked]
        card_counts = _allocate_quotas(sizes, MAX_DISPLAYED_IMAGES)
        heatmap_counts = _allocate_quotas(subject_counts, MAX_HEATMAPS)
        large_count = EXPANDED_CARD_COUNT if sum(sizes) > _SMALL_RUN_SIZE else _SMALL_RUN_SIZE
        sections = []
        for ((status, title), verdicts), card_count, heatmap_count in zip(
            ranked, card_counts, heatmap_counts, strict=True
        ):
            verdicts.sort(key=lambda verdict: verdict.probability or 0)
            cards = [
                Card(verdict, index < large_count, self._get_subject(verdict))
                for index, verdict in enumerate(verdicts[:card_count])
            ]
            for card in [card for card in cards if card.subject][heatmap_count:]:
                card.subject = None
            sections.append(Section(title, status, len(verdicts), cards))
        return sections

    def _get_subject(self, verdict: Verdict) -> str | None:
        """Returns the answer, or else the most probable named class."""
        other_leaves = self._model.rules.taxonomy.other_leaves
        return verdict.answer or next((name for name in verdict.top if name not in other_leaves), None)

    def _render_images(self, card: Card, source: Crop, mapper: ActivationMapper) -> None:
        verdict = card.verdict
        if verdict.status == "error":
            return
        size, quality = _LARGE_THUMBNAIL if card.is_large else _SMALL_THUMBNAIL
        try:
            card.image_url = to_data_url(read_image(source, size), quality)
            if card.subject:
                feature_map = self._model.backbone.compute_feature_map(source)
                for heatmap in mapper.compute_maps(feature_map, [card.subject]).values():
                    card.heatmap_url = to_data_url(render_overlay(heatmap, 42))
        except HybridError as error:  # the file is missing, or the backbone has no feature map
            logger.debug("%s: %s", verdict.input, error)

    def _check_destination(self) -> None:
        path = self.path
        if path.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"{path}: a report is a web page, so its name must end in .html")
        check_overwrite(
            path, lambda file: file.read(len(_SIGNATURE)) == _SIGNATURE, "is not a hybrid report", "--report"
        )
        path.parent.mkdir(parents=True, exist_ok=True)


def write_report(
    model: Model,
    verdicts: Iterable[Verdict],
    path: PathLike,
    fixed_camera: bool = False,
    *,
    regions: RegionChoice = None,
) -> None:
    """Saves verdicts as a self-contained page, with thumbnails of those whose `input` is a file.

    Args:
        model: The model that gave the verdicts.
        verdicts: All verdicts of a run.
        path: The HTML file to write.
        fixed_camera, regions: As they were given to `classify`. A detector's boxes need neither.

    Raises:
        UsageError: If `path` does not end in .html, or is a file that is not a report.
    """
    with HtmlReport(model.with_regions(regions, fixed_camera), path) as report:
        for verdict in verdicts:
            report.add_verdict(verdict)


def _get_record_key(verdict: Verdict) -> tuple[str, Box | None]:
    return verdict.input, cast("Box", tuple(verdict.box)) if verdict.box else None


def _allocate_quotas(sizes: Sequence[int], total: int) -> list[int]:
    """Divides `total` by max-min fairness: what a small section does not need goes to the larger ones.

    >>> _allocate_quotas([1000, 3, 500], 103)
    [50, 3, 50]
    """
    quotas = [0] * len(sizes)
    for allocated_count, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        quotas[index] = min(sizes[index], total // (len(sizes) - allocated_count))
        total -= quotas[index]
    return quotas
