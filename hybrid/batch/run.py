"""Classifies many images as a stream, optionally with a journal from which an interrupted run resumes."""

from __future__ import annotations  # or `inspect.signature` would evaluate `Model`

import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from logging import getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from hybrid.batch import ray_executor
from hybrid.batch.journal import Journal
from hybrid.batch.resume import open_resumable_output
from hybrid.datasets.contexts import ContextTable
from hybrid.errors import HybridError, UsageError
from hybrid.io.discovery import IMAGE_EXTENSIONS, PathLike, find_images, to_path_list
from hybrid.io.images import Box
from hybrid.io.path_matching import PathMatcher
from hybrid.io.progress import ProgressCallback, StdoutProxy
from hybrid.io.text import normalize_name
from hybrid.language.evidence import Facts, read_evidence
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.pipeline.regions.detections import DetectionProposer
from hybrid.pipeline.regions.jobs import ExtractFunction, ExtractionJob
from hybrid.pipeline.regions.proposer import Proposal, WholeImageProposer
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.reporting import megadetector, records
from hybrid.reporting.terminal import escape_control_characters
from hybrid.verdict import Status, Verdict

if TYPE_CHECKING:
    from hybrid.pipeline.model import Model

logger = getLogger(__name__)

FORMATS = (*records.FORMATS, "megadetector")
_FORMAT_BY_SUFFIX = {".csv": "csv", ".json": "megadetector", ".txt": "table"}
_HINT_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".tsv"), "for a spreadsheet, end the name in .csv"),
    **dict.fromkeys((".html", ".htm", ".pdf"), "for a page with the images, use --report FILE.html"),
}


class Run:
    """The images below `paths`, ready to classify. Iterate for verdicts, or `write` or `save` them.

    Args:
        model: The model to classify with.
        paths: Image files, and directories to search.
        given: Facts about every image.
        contexts: A CSV file with contexts for each image or directory. They override those in `given`.
        regions, fixed_camera, detections, min_confidence: The region proposer; see `Model.with_regions`.
        report: An HTML file that `write` and `save` create after the last verdict.
        ray: The address of a running Ray cluster, which then extracts the features.
        progress: Called after each pass of the encoder, with the completed and the total count.

    Raises:
        HybridError: If there are no images, the rules fail a check, or a fact or an input table is invalid.
    """

    def __init__(
        self,
        model: Model,
        paths: PathLike | Iterable[PathLike],
        *,
        given: Facts | None = None,
        contexts: PathLike | None = None,
        regions: RegionChoice = None,
        fixed_camera: bool = False,
        detections: PathLike | None = None,
        min_confidence: float | None = None,
        report: PathLike | None = None,
        ray: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._model = model = model.with_regions(regions, fixed_camera, detections, min_confidence)
        self._proposer, self._ray_address, self._report_progress = model.proposer, ray, progress
        self._paths, self._given = to_path_list(paths), given or {}
        read_evidence(model.rules, self._given)
        model.verify_rules()
        self._images = list(find_images(self._paths))
        if not self._images:
            raise HybridError(
                f"No images in {', '.join(self._paths)}: no name ends in {' '.join(IMAGE_EXTENSIONS)}"
            )
        model.log_region_mismatch()
        self._contexts = self._report = None
        if report is not None:
            from hybrid.reporting.html_report import HtmlReport

            self._report = HtmlReport(model, report)
        if contexts is not None:
            self._contexts = ContextTable(Path(contexts), model.rules, PathMatcher(self._paths, self._images))
        if isinstance(self._proposer, DetectionProposer):
            self._proposer = self._proposer.match_images(PathMatcher(self._paths, self._images))
            # A file that the detector saw and that is now missing gets an error record.
            self._images = list(dict.fromkeys([*self._images, *self._proposer.entries]))

    def __iter__(self) -> Iterator[Verdict]:
        return self._iter_verdicts(None)

    def write(self, stream: TextIO, output_format: str = "table") -> Counter[Status]:
        """Writes each verdict to `stream` as soon as it is computed.

        Returns:
            The number of verdicts of each status.
        """
        if isinstance(stream, StdoutProxy) and not stream.isatty():
            stream = sys.stdout  # the CSV writer checks whether it is redirected to a file
        with self._report or nullcontext():
            verdicts = self._iter_verdicts(None)
            return self._write_verdicts(verdicts, stream, output_format, log_errors=output_format != "table")

    def save(self, output: PathLike, output_format: str | None = None) -> Counter[Status]:
        """As `write`, to a file. After an interruption, the same call resumes the run.

        Args:
            output: The file to write.
            output_format: One of `FORMATS`; by default it follows the suffix of `output`.

        Raises:
            HybridError: If `output` is a file that `save` did not write, or has an unsupported suffix.
        """
        output = Path(output)
        if not output_format and (hint := _HINT_BY_SUFFIX.get(output.suffix.lower())):
            raise UsageError(f"{output}: --output cannot write this kind of file; {hint}")
        output_format = output_format or _FORMAT_BY_SUFFIX.get(output.suffix.lower(), "jsonl")
        if self._report and self._report.path.resolve() == output.resolve():
            raise UsageError(f"{output} cannot be both the --output and the --report")
        if output.is_file() and not any(Path(path).exists() for path in self._paths):
            raise HybridError(f"{', '.join(self._paths)}: no such file or directory. {output} is unchanged.")
        with (
            self._report or nullcontext(),
            open_resumable_output(output, self._model.backbone.identity) as (stream, journal),
        ):
            return self._write_verdicts(self._iter_verdicts(journal), stream, output_format, log_errors=True)

    def _write_verdicts(
        self, verdicts: Iterable[Verdict], stream: TextIO, output_format: str, log_errors: bool
    ) -> Counter[Status]:
        status_counts: Counter[Status] = Counter()

        def count_verdicts() -> Iterator[Verdict]:
            for verdict in verdicts:
                status_counts[verdict.status] += 1
                if self._report:
                    self._report.add_verdict(verdict)
                if log_errors and verdict.status == "error":
                    logger.warning(
                        escape_control_characters(f"{verdict.input}: {verdict.reasons[0].message}")
                    )
                yield verdict

        if output_format == "megadetector":
            self._write_megadetector(count_verdicts(), stream)
        else:
            records.write_verdicts(count_verdicts(), output_format, stream, self._model.rules)
        return status_counts

    def _write_megadetector(self, verdicts: Iterable[Verdict], stream: TextIO) -> None:
        proposer, rules = self._proposer, self._model.rules
        root = self._paths[0] if len(self._paths) == 1 and Path(self._paths[0]).is_dir() else None
        if isinstance(proposer, DetectionProposer):
            megadetector.write_box_verdicts(verdicts, stream, rules, proposer.document, proposer.entries)
        elif isinstance(proposer, WholeImageProposer) or proposer.compares_frames:
            megadetector.write_image_verdicts(verdicts, stream, rules, root)
        else:
            verdicts = list(verdicts)
            entries = _build_detection_entries(verdicts, root)
            document = {"detection_categories": {"1": "animal"}, "images": list(entries.values())}
            megadetector.write_box_verdicts(verdicts, stream, rules, document, entries)

    def _iter_verdicts(self, journal: Journal | None) -> Iterator[Verdict]:
        with self._open_executor() as execute_jobs, ExitStack() as cleanup:

            def extract_with_progress(jobs: Sequence[ExtractionJob]) -> Iterator[ImageFeatures]:
                results = cleanup.enter_context(closing(execute_jobs(jobs)))  # cancels pending jobs on exit
                for completed_count, features in enumerate(results, 1):
                    if self._report_progress:
                        self._report_progress(completed_count, len(jobs))
                    yield features

            def encode_crops(crops: Iterable[tuple[Proposal, Box]]) -> Generator[ImageFeatures]:
                # The journal stores crops, not their blend, which depends on the other frames of the run.
                jobs = [ExtractionJob.from_box(proposal.name, box) for proposal, box in crops]
                if journal:
                    yield from journal.extract_features(jobs, extract_with_progress)
                else:
                    yield from extract_with_progress(jobs)

            proposals = list(self._proposer.propose_regions(self._images))
            features = self._model.roi_extractor.extract_with_encoder(proposals, encode_crops)
            yield from self._model.iter_verdicts(features, (self._get_facts(each.name) for each in proposals))

    def _open_executor(self) -> AbstractContextManager[ExtractFunction]:
        backbone = self._model.backbone
        if self._ray_address:
            return ray_executor.connect_cluster(self._ray_address, backbone)
        return nullcontext(lambda jobs: backbone.extract_features(job.get_source() for job in jobs))

    def _get_facts(self, path: str) -> Facts:
        if self._contexts is None:
            return self._given
        contexts = self._contexts.get_contexts(path)
        overridden = set(map(normalize_name, contexts))
        return {
            name: value for name, value in self._given.items() if normalize_name(name) not in overridden
        } | contexts


def _build_detection_entries(verdicts: Iterable[Verdict], root: str | None) -> dict[str, dict[str, Any]]:
    """Returns an entry in MegaDetector's format for each input, with the boxes of its verdicts."""
    entries: dict[str, dict[str, Any]] = {}
    for verdict in verdicts:
        path = Path(verdict.input).relative_to(root) if root else Path(verdict.input)
        file = records.escape_surrogates(path.as_posix())
        entry = entries.setdefault(verdict.input, {"file": file, "detections": []})
        if verdict.status == "error":
            entry |= {"failure": verdict.reasons[0].message, "detections": None}
        elif verdict.box and entry["detections"] is not None:
            entry["detections"].append({"category": "1", "conf": 1.0, "bbox": verdict.box})
    return entries
