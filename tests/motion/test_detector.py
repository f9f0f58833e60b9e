"""Motion detection and tracking, without the network, on synthetic video with known ground truth."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.synthetic_video import MovingObject, make_background, render_frames
from hybrid.watching.frame_sources import read_frames
from hybrid.watching.tracking import compute_iou
from hybrid.watching.tracking_loop import track_frames


def run_tracker(frames, live=False):
    """Returns the frame results, and the first and last frame index of each track."""
    updates = [
        (update.frame_result, update.ended_tracks)
        for update in track_frames(read_frames(frames, live=False), live)
    ]
    spans = [(track.first.frame, track.latest.frame.index) for _, ended in updates for track in ended]
    return [result for result, _ in updates if result], sorted(spans)


def find_motion_frames(frames, live=False):
    return [result.frame for result in run_tracker(frames, live)[0] if result.motion]


@pytest.fixture(params=["earth", "flat", "coffee", "rocket"])
def background(request, background_image, example_directory):
    if request.param in ("earth", "flat"):
        return background_image if request.param == "earth" else np.full_like(background_image, 90)
    return np.asarray(Image.open(example_directory / f"{request.param}.jpg").resize((320, 240)))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("noise", [0, 3, 10])
def test_noise_drift_infrared_and_overlay_are_not_motion(background, noise, live):
    assert find_motion_frames(render_frames(background, 70, noise=noise, night=range(35, 55)), live) == []


def test_greyscale_noise_is_not_motion(background):
    assert find_motion_frames(frame[..., 1] for frame in render_frames(background, 60, noise=10)) == []


@pytest.mark.parametrize(
    "change_illumination",
    [
        lambda frame, index: frame * (1.3 if index >= 10 else 1),
        lambda frame, index: frame * (0.3 if index >= 10 else 1),
        lambda frame, index: frame * (0 if 10 <= index < 20 else 1),
        lambda frame, index: frame + (25 if index >= 10 else 0),
        lambda frame, index: frame * (1 - index / 34),
        lambda frame, index: frame * (1.15 if index % 2 else 0.9),
        lambda frame, index: frame.mean(2, keepdims=True).repeat(3, 2) if index >= 10 else frame,
        lambda frame, index: 255 * (frame / 255) ** (0.7 if index >= 10 else 1),
        lambda frame, index: (
            frame * (1 - 0.3 / (1 + np.exp((np.arange(320) - 12 * index + 90) / 25)))[:, None]
        ),
    ],
    ids=["brighter", "darker", "blackout", "haze", "dusk", "flicker", "grey", "gamma", "cloud"],
)
def test_illumination_changes_are_not_motion(background, change_illumination):
    frames = (
        change_illumination(frame.astype(float), index)
        for index, frame in enumerate(render_frames(background, 30, drift=0))
    )
    assert find_motion_frames(frame.clip(0, 255).astype(np.uint8) for frame in frames) == []


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("night", [range(0), range(5, 40)])
def test_motion_is_flagged_from_its_first_frame_to_its_last(background, cat_path, night, live):
    moving_object = MovingObject(cat_path, range(12, 32))
    frame_results, spans = run_tracker(
        render_frames(background, 40, [moving_object], noise=2, night=night), live
    )
    assert [result.frame for result in frame_results if result.motion] == list(moving_object.frames)
    assert spans == [(12, 31)]
    assert not any(result.looming for result in frame_results)


def test_boxes_match_object_at_any_resolution(cat_path):
    moving_object = MovingObject(cat_path, range(6, 9), (0.3, 0.4, 0.2), (0.5, 0.6, 0.2))
    for width, height in (1280, 720), (500, 900):
        for result in run_tracker(render_frames(make_background((width, height)), 9, [moving_object]))[0][6:]:
            x, y, box_height = moving_object.get_position(result.frame)
            box_width = box_height * height / width * np.divide(*Image.open(cat_path).size)
            assert (
                compute_iou(result.boxes[0], (x - box_width / 2, y - box_height / 2, box_width, box_height))
                > 0.75
            )


def test_twenty_pixel_object_is_detected_in_720p(cat_path):
    moving_object = MovingObject(cat_path, range(6, 9), (0.3, 0.5, 20 / 720), (0.35, 0.5, 20 / 720))
    assert find_motion_frames(render_frames(make_background((1280, 720)), 10, [moving_object])) == [6, 7, 8]


def test_equal_brightness_object_is_detected_by_color():
    frames = [np.full((90, 160, 3), 100, np.uint8) for _ in range(8)]
    frames[6][30:50, 30:50] = (200, 60, 44)
    assert find_motion_frames(frames) == [6]


@pytest.mark.parametrize("fraction", [0.45, 0.7])
def test_large_occlusion_is_not_an_illumination_change(background_image, fraction):
    frames = list(render_frames(background_image, 14))
    for frame in frames[8:11]:
        frame[:, : int(fraction * 320)] = 25
    frame_results, spans = run_tracker(frames)
    assert spans == [(8, 10)]
    assert compute_iou(frame_results[8].boxes[0], (0, 0, fraction, 1)) > 0.9


def test_object_in_first_frame_of_burst_is_detected(background_image, cat_path):
    first = render_frames(background_image, 5, [MovingObject(cat_path, range(1))])
    second = render_frames(make_background((320, 180), seed=1), 5, [MovingObject(cat_path, range(2))])
    assert run_tracker([*first, *second])[1] == [(0, 0), (5, 6)]


def test_initially_present_object_leaves_no_ghost(background_image, cat_path):
    frames = render_frames(
        background_image, 30, [MovingObject(cat_path, range(10), (0.3, 0.5, 0.3), (0.3, 0.5, 0.3))]
    )
    assert find_motion_frames(frames, live=True) == [10]


def test_object_keeps_its_track_while_stationary(background_image, cat_path):
    start, stop = (0.2, 0.5, 0.3), (0.5, 0.5, 0.3)
    segments = [
        MovingObject(cat_path, range(6, 16), start, stop),
        MovingObject(cat_path, range(16, 70), stop, stop),
    ]
    frame_results, spans = run_tracker(
        render_frames(
            background_image, 100, [*segments, MovingObject(cat_path, range(70, 80), stop, (0.85, 0.5, 0.3))]
        )
    )
    assert not any(result.motion for result in frame_results[50:70] + frame_results[80:])
    assert spans == [(6, 79)]


def test_two_objects_give_two_tracks(background_image, cat_path):
    upper = MovingObject(cat_path, range(6, 26), (0.1, 0.27, 0.2), (0.9, 0.27, 0.2))
    lower = MovingObject(cat_path, range(10, 30), (0.9, 0.75, 0.2), (0.1, 0.75, 0.2))
    assert run_tracker(render_frames(background_image, 36, [upper, lower]))[1] == [(6, 25), (10, 29)]


def test_dynamic_background_is_suppressed(background_image, cat_path):
    rng, frames = (
        np.random.default_rng(0),
        list(render_frames(background_image, 260, [MovingObject(cat_path, range(240, 250))], drift=0)),
    )
    for frame in frames:
        foliage = frame[25:55, 20:70]
        foliage[:] = np.roll(foliage, rng.integers(-3, 4, 2), (0, 1))
    motion_frames = find_motion_frames(frames)
    assert motion_frames[0] < 10
    assert len([frame for frame in motion_frames if 120 <= frame < 240]) <= 3
    assert set(range(240, 250)) <= set(motion_frames)


@pytest.mark.parametrize(
    ("frame_count", "start", "end", "expect_looming"),
    [
        (30, (0.5, 0.5, 0.12), (0.5, 0.5, 0.6), True),
        (8, (0.3, 0.4, 0.1), (0.45, 0.55, 0.5), True),
        (30, (0.5, 0.5, 0.3), (0.5, 0.5, 2.5), True),
        (30, (0.5, 0.5, 0.6), (0.5, 0.5, 0.12), False),
        (30, (-0.2, 0.5, 0.5), (1.2, 0.5, 0.5), False),
        (30, (-0.1, -0.1, 0.4), (0.6, 0.6, 0.4), False),
        (30, (0.5, 1.2, 0.4), (0.5, 0.5, 0.4), False),
    ],
    ids=["approach", "dash", "collision", "retreat", "crossing", "from a corner", "from below"],
)
def test_only_an_approach_is_looming(background_image, cat_path, frame_count, start, end, expect_looming):
    frame_results, spans = run_tracker(
        render_frames(
            background_image, 8 + frame_count, [MovingObject(cat_path, range(8, 8 + frame_count), start, end)]
        )
    )
    assert len(spans) == 1
    assert any(result.looming for result in frame_results) == expect_looming
    assert frame_results[-3].looming == expect_looming


def test_frames_of_another_size_start_a_new_scene(background_image):
    frame_results, spans = run_tracker(
        [
            *render_frames(background_image, 4),
            *render_frames(background_image[:, :200], 4),
            np.zeros((1, 1, 3), np.uint8),
        ]
    )
    assert [result.frame for result in frame_results if result.new_scene] == [0, 4, 8]
    assert spans == []
