"""`watch` with the real network, through the Python API and the command line."""

import json
import sys
import threading
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import ExifTags, Image

import hybrid
from benchmarks.synthetic_video import MovingObject, make_background, render_frames, save_frames, save_video
from hybrid.errors import HybridError, UsageError
from hybrid.pipeline.regions.roi_features import RoiFeatures
from hybrid.watching import Event, FrameResult, frame_sources
from hybrid.watching.track_classifier import TrackFeatureAverage


@pytest.fixture(scope="module")
def frames(example_directory, cat_path):
    """A cat in frames 6 to 15, and a cup of coffee in 24 to 29."""
    moving_objects = [
        MovingObject(cat_path, range(6, 16), (0.3, 0.55, 0.4), (0.6, 0.55, 0.4)),
        MovingObject(example_directory / "coffee.jpg", range(24, 30), (0.7, 0.5, 0.3), (0.6, 0.5, 0.3)),
    ]
    return list(render_frames(make_background((640, 360)), 36, moving_objects, noise=2, drift=0.1))


@pytest.fixture(scope="module")
def frame_directory(frames, tmp_path_factory):
    return save_frames(frames, tmp_path_factory.mktemp("frames"))


def split_results(results):
    results = list(results)
    return ([result for result in results if isinstance(result, kind)] for kind in (FrameResult, Event))


def get_frame_spans(events):
    return [(event.first.frame, event.last.frame) for event in events]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_object_gives_one_event_and_ood_object_is_unknown(model, frame_directory):
    frame_results, events = split_results(hybrid.watch(frame_directory, model))
    assert [result.input for result in frame_results] == [
        str(frame_directory / f"frame{index}.jpg") for index in range(36)
    ]
    assert [result.frame for result in frame_results if result.verdict] == [*range(6, 16), *range(24, 30)]
    assert get_frame_spans(events) == [(6, 15), (24, 29)]
    assert [(event.verdict.status, event.verdict.answer) for event in events] == [
        ("known", "cat"),
        ("unknown", None),
    ]
    assert events[1].verdict.reasons
    assert model.classify(events[0].picture())[0].answer == "cat"


def test_every_frame_option_extracts_features_from_all_frames(model, frames):
    [sampled], [exhaustive] = (
        list(split_results(hybrid.watch(frames[:20], model, every_frame=every_frame)))[1]
        for every_frame in (False, True)
    )
    assert 1 < sampled.looks < exhaustive.looks == 10
    assert sampled.verdict.answer == exhaustive.verdict.answer


def test_given_facts_are_applied_and_validated(model, frames):
    _, [event] = split_results(hybrid.watch(frames[:8], model, given={"hooves": True}))
    assert event.verdict.answer != "cat"
    with pytest.raises(UsageError, match="hooves"):
        hybrid.watch(frames, model, given={"hoofs": True})


def test_duplicate_frames_do_not_raise_posterior(model, cat_path):
    image_features, average = next(model.backbone.extract_features([cat_path])), TrackFeatureAverage()
    for _ in range(100):
        averaged = average.add_features(
            RoiFeatures(image_features.name, image_features.features, contrast=image_features.contrast), 2.0
        )
    assert model.predict_from_features([averaged]) == model.predict_from_features([image_features])


def test_track_features_are_a_weighted_mean():
    average = TrackFeatureAverage()
    for features, weight in ([1.0, 0.0], 1), (None, 9), ([0.0, 1.0], 3):
        averaged = average.add_features(RoiFeatures("", features and np.array(features)), weight)
    assert (averaged.features.tolist(), average.frame_count) == ([0.25, 0.75], 2)


def test_live_source_does_not_block_on_network(model, frames, monkeypatch):
    """The network blocks until the last frame has its result, so a detector that waited would hang."""
    released, extract_original, yielded_indices = threading.Event(), model.backbone.extract_image_features, []

    def extract_when_released(source, name):
        assert name == "blank" or released.wait(30)
        return extract_original(source, name)

    def generate_frames():
        buffer = np.empty_like(frames[0])  # reused for every frame, as capture loops do
        for index, frame in enumerate([*frames[:16], *frames[:1] * 2]):
            buffer[:] = frame
            yielded_indices.append(index)
            yield buffer
        released.set()

    monkeypatch.setattr(model.backbone, "extract_image_features", extract_when_released)
    events = []
    for result in hybrid.watch(generate_frames(), model, live=True):
        if isinstance(result, Event):
            events.append(result)
        else:
            assert result.frame == yielded_indices[-1]
            assert result.motion == (6 <= result.frame < 16)
            assert not result.motion or result.verdict.status == "unknown"
    assert get_frame_spans(events) == [(6, 15)]
    assert (events[0].verdict.answer, events[0].looks <= 2) == ("cat", True)


def test_stopped_camera_yields_events_before_raising(model, frames, tmp_path, monkeypatch):
    video, capture = save_video(frames[:12], tmp_path / "a.avi", "mjpeg"), frame_sources.cv2.VideoCapture
    monkeypatch.setattr(frame_sources.cv2, "VideoCapture", lambda index: capture(str(video)))
    results = []
    with pytest.raises(HybridError, match="camera 0: it has stopped"):
        results.extend(hybrid.watch("0", model))
    frame_results, [event] = split_results(results)
    assert (len(frame_results), event.verdict.answer, event.best.input) == (12, "cat", "camera 0")


def test_keyboard_interrupt_flushes_open_tracks(model, frames):
    def generate_frames():
        yield from frames[:9]
        raise KeyboardInterrupt

    results = []
    with pytest.raises(KeyboardInterrupt):
        results.extend(hybrid.watch(generate_frames(), model, live=True))
    assert get_frame_spans(results[-1:]) == [(6, 8)]


def test_capture_time_gap_ends_tracks(model, frames, tmp_path):
    for index, frame in enumerate(frames[6:16]):
        capture_time = datetime(2026, 5, 1) + timedelta(seconds=index, hours=index // 5)
        (exif := Image.Exif())[ExifTags.Base.DateTime] = f"{capture_time:%Y:%m:%d %H:%M:%S}"
        Image.fromarray(frame).save(tmp_path / f"{index}.jpg", exif=exif)
    _, events = split_results(hybrid.watch(tmp_path, model))
    assert {event.first.time for event in events} >= {0, 3605}
    assert all(last < 5 or first >= 5 for first, last in get_frame_spans(events))


def test_video_gives_same_events_as_its_frames(model, frames, tmp_path):
    frame_results, events = split_results(hybrid.watch(save_video(frames, tmp_path / "a.mp4"), model))
    assert [result.time for result in frame_results] == [index / 25 for index in range(36)]
    assert (get_frame_spans(events), events[0].verdict.answer) == ([(6, 15), (24, 29)], "cat")


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mkv", "libx264", {}),
        ("a.avi", "mjpeg", {}),
        ("b.avi", "mpeg4", {}),
    ],
)
def test_truncated_video_outputs_frames_before_failing(
    run_cli, cat_path, background_image, tmp_path, name, codec, options
):
    video = save_video(
        render_frames(background_image, 40, [MovingObject(cat_path, range(5, 40))]),
        tmp_path / name,
        codec,
        **options,
    )
    assert len(list(frame_sources.read_frames(video, live=False))) == 40
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 7 // 10])
    result = run_cli("watch", video, "--format", "jsonl", "--events", tmp_path / "events.jsonl")
    indices = [record["frame"] for record in parse_json_lines(result.stdout)]
    assert (result.exit_code, indices) == (1, list(range(len(indices))))
    assert 10 < len(indices) < 40
    assert "truncated" in result.stderr
    assert parse_json_lines((tmp_path / "events.jsonl").read_text())[0]["first_frame"] == 5


def test_corrupt_video_is_decoded_to_its_end(frames, tmp_path):
    content = bytearray((video := save_video(frames, tmp_path / "a.mp4")).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    video.write_bytes(content)
    decoded_frames = []
    with pytest.raises(HybridError, match="corrupt"):
        decoded_frames.extend(frame_sources.read_frames(video, live=False))
    assert decoded_frames[-1].time > 1.3


def test_command_writes_frames_events_and_crops(run_cli, frame_directory, tmp_path):
    events_path = tmp_path / "events.jsonl"
    result = run_cli(
        "watch",
        frame_directory,
        "--format",
        "jsonl",
        "--events",
        events_path,
        "--pictures",
        tmp_path / "best",
    )
    static_record, motion_record = parse_json_lines(result.stdout)[5:7]
    assert (static_record["motion"], static_record["boxes"], "status" in static_record) == (False, [], False)
    assert (
        motion_record["frame"],
        motion_record["motion"],
        len(motion_record["boxes"][0]),
        motion_record["answer"],
    ) == (
        6,
        True,
        4,
        "cat",
    )
    first = parse_json_lines(events_path.read_text())[0]
    assert (first["first_frame"], first["last_frame"], first["answer"]) == (6, 15, "cat")
    assert Image.open(first["picture"]).width > 200

    earlier, table = (
        events_path.read_text(),
        run_cli("watch", frame_directory, "--events", events_path).stdout,
    )
    assert (tmp_path / "events.1.jsonl").read_text() == earlier
    assert "#1  frames 6-15" in table
    assert table.endswith("frames: 36, with motion: 16, events: 2\n")


def test_other_files_are_not_overwritten_with_events(run_cli, frame_directory, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert (run_cli("watch", frame_directory, "--events", notes).exit_code, notes.read_text()) == (2, "mine")


def test_unreadable_frame_has_error_record_and_keeps_track(run_cli, frames, tmp_path):
    (save_frames(frames[:12], tmp_path) / "frame8.jpg").write_bytes(b"junk")
    result = run_cli("watch", tmp_path, "--format", "jsonl")
    before, unreadable, after = parse_json_lines(result.stdout)[7:10]
    assert (result.exit_code, unreadable["status"], unreadable["motion"]) == (1, "error", False)
    assert before["tracks"] == after["tracks"] == [1]
    assert "frame8.jpg: not an image" in result.stderr


def test_invalid_sources_are_rejected(run_cli, cat_path, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_text("no video")
    for source, message in [
        (tmp_path / "absent", "no such file, directory or camera"),
        (tmp_path, "No frames in"),
        (tmp_path / "a.mp4", "not a video"),
        (cat_path, "not a video"),
    ]:
        result = run_cli("watch", source)
        assert (result.exit_code, result.stdout, message in result.stderr) == (1, "", True)
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "hybrid.watching.video")
    assert "`video` extra" in run_cli("watch", tmp_path / "a.mp4").stderr
