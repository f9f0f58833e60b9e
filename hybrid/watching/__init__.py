"""Runs motion detection on every frame, and the network only on the regions that moved."""

from collections.abc import Generator
from contextlib import closing

from hybrid.io.discovery import PathLike
from hybrid.language.evidence import Facts, read_evidence
from hybrid.pipeline.model import Model, ensure_model
from hybrid.pipeline.regions.fixed_camera import FixedCameraProposer
from hybrid.pipeline.regions.proposer import WholeImageProposer
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.watching.frame_sources import FrameSource, get_camera_index, read_frames
from hybrid.watching.results import Event, FrameResult
from hybrid.watching.track_classifier import LiveTrackClassifier, OfflineTrackClassifier
from hybrid.watching.tracking_loop import track_frames

__all__ = ["Event", "FrameResult", "watch"]


def watch(
    source: FrameSource,
    model: Model | PathLike | None = None,
    *,
    given: Facts | None = None,
    live: bool | None = None,
    every_frame: bool = False,
    regions: RegionChoice = None,
) -> Generator[FrameResult | Event]:
    """Tracks and classifies the objects that move before a fixed camera.

    Args:
        source: A directory of frames, a video file, a camera index, or an iterable of paths, images or
            RGB arrays.
        model: A model or its directory; by default the bundled `mammals`.
        given: Facts about every frame.
        live: Yield each frame at once, and drop the frames that the network has no time for. The default
            for a camera.
        every_frame: If not live, extract features in every frame of a track, even if it has not moved.
        regions: The region proposer. Of its boxes in a frame, a track uses the one that it overlaps most.
            By default the model's own; in place of whole images or detections, the box of the motion.

    Returns:
        A `FrameResult` for each frame, and an `Event` for each track when it ends.

    Raises:
        HybridError: If a video is corrupt or a camera stops, after all readable frames have been yielded.
    """
    model = ensure_model(model).with_regions(regions)
    if isinstance(model.proposer, WholeImageProposer) and regions is None:
        model = model.with_regions(fixed_camera=True)
    if model.learned.regions != WholeImageProposer.name:  # no certificate covers tracks, so none is withdrawn
        model.log_region_mismatch()
    read_evidence(model.rules, given or {})
    model.verify_rules()
    live = get_camera_index(source) is not None if live is None else live
    frames = read_frames(source, live)
    # Blended features include the whole frame, so two tracks in one frame would get the same class.
    single_track = isinstance(model.proposer, FixedCameraProposer) and model.proposer.blend

    def iter_results() -> Generator[FrameResult | Event]:
        updates = track_frames(frames, live, single_track)
        with closing(frames):
            if live:
                yield from LiveTrackClassifier(model, given).classify_tracks(updates)
            else:
                yield from OfflineTrackClassifier(model, given).classify_tracks(updates, every_frame)

    return iter_results()
