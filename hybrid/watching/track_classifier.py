"""Extracts the features of tracked regions, averages them by track, and classifies the averages."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hybrid.io.cpu import CPU_COUNT
from hybrid.io.images import Box, Crop, ImageInput
from hybrid.language.evidence import Facts
from hybrid.motion.roi import RegionOfInterest
from hybrid.pipeline.regions.fixed_camera import FixedCameraProposer
from hybrid.pipeline.regions.proposer import Proposal, Region
from hybrid.pipeline.regions.roi_features import RoiFeatures
from hybrid.verdict import Reason, Verdict
from hybrid.watching.results import Event, FrameResult
from hybrid.watching.tracking import Track, TrackObservation, compute_iou
from hybrid.watching.tracking_loop import TrackerUpdate

if TYPE_CHECKING:
    from hybrid.pipeline.model import Model

EXTRACTION_INTERVAL_FRAMES = 12
"""A track's features are extracted again after this many frames, or as soon as it has moved."""

_MIN_STATIONARY_IOU = 0.5  # with the box of the last extraction
_MIN_QUALITY_GAIN = 1.2  # over all extracted observations, for one more extraction when a track ends
_MAX_BATCH_STEPS = 256
_MAX_BATCH_EXTRACTIONS = 32
_MAX_PENDING_EXTRACTIONS = 4 * CPU_COUNT  # each holds a whole frame
_MAX_PENDING_EVENTS = 8  # that wait for their last extraction, on a live source


class TrackFeatureAverage:
    """The weighted mean of the features of one track.

    The frames show one object, so a hundred of them must not give more evidence than one image does:
    they only average out pose and blur.
    """

    def __init__(self) -> None:
        self.mean: RoiFeatures | None = None
        self.verdict: Verdict | None = None
        self.frame_count, self._total_weight = 0, 0.0
        self.last_submitted: TrackObservation | None = None
        self._max_quality = 0.0

    def mark_submitted(self, observation: TrackObservation) -> TrackObservation:
        """Records that `observation` is sent to the network, and returns it."""
        self.last_submitted, self._max_quality = observation, max(self._max_quality, observation.quality)
        return observation

    def is_stale(self, observation: TrackObservation) -> bool:
        """Whether `observation` is due for extraction."""
        return (
            self.last_submitted is None
            or observation.frame.index >= self.last_submitted.frame.index + EXTRACTION_INTERVAL_FRAMES
            or compute_iou(observation.box, self.last_submitted.box) < _MIN_STATIONARY_IOU
        )

    def has_missed(self, best: TrackObservation) -> bool:
        """Whether `best` is of clearly higher quality than every submitted observation."""
        return best.quality > _MIN_QUALITY_GAIN * self._max_quality

    def add_features(self, added: RoiFeatures, weight: float) -> RoiFeatures:
        """Returns the updated mean. An unreadable frame is ignored, and returned if there is no mean yet."""
        if added.features is not None:
            self.frame_count, self._total_weight = self.frame_count + 1, self._total_weight + weight
            if self.mean and (previous := self.mean.features) is not None:
                features = previous + weight / self._total_weight * (added.features - previous)
                added = replace(added, features=features, contrast=max(added.contrast, self.mean.contrast))
            self.mean = added
        return self.mean or added


class TrackClassifier:
    """The state that the offline and the live classifier share."""

    def __init__(self, model: Model, given: Facts | None) -> None:
        self._model, self._given = model, given
        self._averages: dict[int, TrackFeatureAverage] = {}

    def _extract_features(self, observation: TrackObservation) -> RoiFeatures:
        return self._extract_region(observation.frame.load_image(), observation.frame.name, observation.roi)

    def _extract_region(self, image: ImageInput, name: str, roi: RegionOfInterest) -> RoiFeatures:
        proposal = Proposal(image, name, self._select_region(image, roi))
        return self._model.roi_extractor.extract_proposal_features(proposal)

    def _select_region(self, image: ImageInput, roi: RegionOfInterest) -> Region:
        """Returns the proposed region that overlaps the motion most, or the motion's own box if none does."""
        proposer = self._model.proposer
        if isinstance(proposer, FixedCameraProposer):  # the tracker has subtracted the background already
            return proposer.build_region(roi)

        def compute_overlap(proposal: Proposal) -> float:
            return 0 if proposal.skip_reason else compute_iou(proposal.region.crop_box, roi.tight_box)

        best = max(proposer.propose_regions([image]), key=compute_overlap)
        return best.region if compute_overlap(best) else Region.from_box(roi.tight_box)

    def _get_average(self, track: Track) -> TrackFeatureAverage:
        return self._averages.setdefault(track.track_id, TrackFeatureAverage())


@dataclass(frozen=True)
class _Step:
    """A tracker update, with the extractions that its results wait for."""

    update: TrackerUpdate
    extractions: list[tuple[TrackFeatureAverage, float, Future[RoiFeatures]]]
    first_moving: TrackFeatureAverage | None
    ended: list[tuple[Track, TrackFeatureAverage]]


class OfflineTrackClassifier(TrackClassifier):
    """For files. Waits for every extraction, so that the results do not depend on the machine's speed."""

    def classify_tracks(
        self, updates: Iterable[TrackerUpdate], every_frame: bool
    ) -> Iterator[FrameResult | Event]:
        """Yields the results of `updates`, in order."""
        # Not `Executor.map(buffersize=)`: most updates need no extraction, so a bound on updates would idle
        # the workers, and a bound on extractions would hold back the results of frames without motion.
        executor = ThreadPoolExecutor(CPU_COUNT)
        steps: list[_Step] = []
        pending: deque[Future[RoiFeatures]] = deque()
        extraction_count = 0
        try:
            for update in updates:
                steps.append(step := self._submit_step(update, executor, every_frame))
                pending.extend(future for _, _, future in step.extractions)
                extraction_count += len(step.extractions)
                while len(pending) > _MAX_PENDING_EXTRACTIONS:
                    pending.popleft().result()
                if (
                    not extraction_count
                    or extraction_count >= _MAX_BATCH_EXTRACTIONS
                    or len(steps) >= _MAX_BATCH_STEPS
                    or not update.frame_result
                ):
                    yield from self._finish_steps(steps)
                    steps, extraction_count = [], 0
        finally:
            executor.shutdown(cancel_futures=True)

    def _submit_step(self, update: TrackerUpdate, executor: ThreadPoolExecutor, every_frame: bool) -> _Step:
        ended = [(track, self._averages.pop(track.track_id)) for track in update.ended_tracks]
        moving = [(track, self._get_average(track)) for track in update.moving_tracks]
        due = [(average, track.best) for track, average in ended if average.has_missed(track.best)]
        due += [
            (average, track.latest)
            for track, average in moving
            if every_frame or average.is_stale(track.latest)
        ]
        extractions = [
            (average, each.quality, executor.submit(self._extract_features, average.mark_submitted(each)))
            for average, each in due
        ]
        return _Step(update, extractions, moving[0][1] if moving else None, ended)

    def _finish_steps(self, steps: list[_Step]) -> Iterator[FrameResult | Event]:
        means = [
            average.add_features(future.result(), weight)
            for step in steps
            for average, weight, future in step.extractions
        ]
        verdicts = iter(self._model.predict_from_features(means, self._given))
        for step in steps:
            for average, _, _ in step.extractions:
                average.verdict = next(verdicts)
            yield from (_build_event(track, average) for track, average in step.ended)
            yield from _emit_frame_result(step.update, step.first_moving)


class LiveTrackClassifier(TrackClassifier):
    """For a live source. The network runs on its own thread, and frames are dropped while it is busy."""

    def classify_tracks(self, updates: Iterable[TrackerUpdate]) -> Iterator[FrameResult | Event]:
        """Yields each frame's result at once, and each event after its last extraction."""
        self._warm_up_model()
        executor = ThreadPoolExecutor(1)
        last_task: Future[None] = executor.submit(lambda: None)
        pending: deque[tuple[Track, TrackFeatureAverage, Future[None]]] = deque()
        try:
            for update in updates:
                if last_task.done():
                    last_task.result()
                for track in update.ended_tracks:
                    average = self._averages.pop(track.track_id)
                    if average.has_missed(track.best) and len(pending) < _MAX_PENDING_EVENTS:
                        last_task = executor.submit(
                            self._update_verdict, average, average.mark_submitted(track.best)
                        )
                    pending.append((track, average, last_task))
                moving = [(track, self._get_average(track)) for track in update.moving_tracks]
                if moving and last_task.done():
                    track, average = min(
                        moving, key=lambda pair: last.frame.index if (last := pair[1].last_submitted) else -1
                    )
                    last_task = executor.submit(
                        self._update_verdict, average, average.mark_submitted(track.latest)
                    )
                if update.frame_result:
                    yield from _emit_frame_result(update, moving[0][1] if moving else None)
                while pending and (pending[0][2].done() or not update.frame_result):
                    track, average, task = pending.popleft()
                    task.result()
                    yield _build_event(track, average)
                if update.failure:
                    raise update.failure
        finally:
            executor.shutdown(cancel_futures=True)

    def _update_verdict(self, average: TrackFeatureAverage, observation: TrackObservation) -> None:
        mean = average.add_features(self._extract_features(observation), observation.quality)
        [average.verdict] = self._model.predict_from_features([mean], self._given)

    def _warm_up_model(self) -> None:
        """Runs before the first frame: importing torch blocks motion detection, even from another thread."""
        features = self._extract_region(np.zeros((8, 8, 3), np.uint8), "blank", RegionOfInterest())
        self._model.predict_from_features([features], self._given)


def _emit_frame_result(update: TrackerUpdate, average: TrackFeatureAverage | None) -> Iterator[FrameResult]:
    if result := update.frame_result:
        yield (
            replace(result, verdict=_build_verdict(average, result.input, result.boxes[0]))
            if average
            else result
        )
    elif update.failure:
        raise update.failure


def _build_event(track: Track, average: TrackFeatureAverage) -> Event:
    best = track.best
    return Event(
        track.track_id,
        track.first,
        track.latest.frame.reference,
        best.frame.reference,
        best.box,
        track.has_loomed,
        average.frame_count,
        _build_verdict(average, best.frame.name, best.box),
        lambda: Crop(best.frame.load_image(), best.roi.square_box),
    )


def _build_verdict(average: TrackFeatureAverage, name: str, box: Box) -> Verdict:
    not_classified = Reason(
        "ambiguous", "something moved, but there has been no time to look at it", cause="not_classified"
    )
    verdict = average.verdict or Verdict(name, "unknown", reasons=[not_classified])
    return replace(verdict, input=name, box=list(box), taken=None)  # the mean has no single capture time
