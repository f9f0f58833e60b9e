"""`--fixed-camera`: offline background subtraction, and models that are fitted on its regions."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import hybrid
from benchmarks.synthetic_video import MovingObject, make_background, render_frames
from hybrid.errors import HybridError, UsageError
from hybrid.motion import offline
from hybrid.motion.offline import find_changed_regions
from hybrid.watching import Event

SIZE = 384, 216


def render_burst(image, scene):
    """Returns three frames that a small object crosses, and objects without it."""
    visit = MovingObject(image, range(3), (0.25, 0.5, 0.25), (0.75, 0.6, 0.25))
    return list(render_frames(make_background(SIZE, scene), 5, [visit], noise=2, seed=scene))


def save_frames(frames, directory, prefix=""):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [str(directory / f"{prefix}{number}.png") for number in range(len(frames))]
    for frame, path in zip(frames, paths, strict=True):
        Image.fromarray(frame).save(path, compress_level=1)
    return paths


def get_centres(rois):
    return [roi.box and round(roi.box[0] + roi.box[2] / 2, 2) for roi in rois]


def test_moving_object_is_located_in_its_frames(cat_path):
    assert get_centres(find_changed_regions(render_burst(cat_path, 0))) == pytest.approx(
        [0.25, 0.5, 0.75, None, None], abs=0.011
    )


def test_regions_ignore_paths_order_duplicates_and_other_cameras(cat_path, example_directory, tmp_path):
    frames = render_burst(cat_path, 0)
    expected = find_changed_regions(save_frames(frames, tmp_path / "plain"))
    by_label = save_frames(frames[:3], tmp_path / "cat", "z") + save_frames(
        frames[3:], tmp_path / "empty", "a"
    )
    copies = save_frames(frames, tmp_path / "backup")
    others = save_frames(
        [*render_burst(cat_path, 1), *(frame[:, :200] for frame in render_burst(cat_path, 0))],
        tmp_path / "cat",
    )
    (tmp_path / "junk.png").write_text("junk")
    all_paths = [
        *by_label,
        *copies,
        *others,
        str(tmp_path / "junk.png"),
        str(example_directory / "rocket.jpg"),
    ]
    rois = find_changed_regions(all_paths[::-1])[::-1]
    assert rois[:5] == rois[5:10] == expected
    assert [roi.lacks_background for roi in rois] == [False] * 20 + [True] * 2


def test_blocked_and_cached_search_give_the_same_regions(cat_path, tmp_path, monkeypatch):
    paths = [
        path
        for scene in range(3)
        for path in save_frames(render_burst(cat_path, scene), tmp_path, f"{scene}-")
    ]
    expected = find_changed_regions(paths)
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    for name, value in ("_BLOCK_SIZE", 4), ("SEARCH_WINDOW", 4), ("_MIN_FRAMES_TO_CACHE", 2):
        monkeypatch.setattr(offline, name, value)
    assert find_changed_regions(paths) == expected
    with monkeypatch.context() as patch:
        patch.setattr(offline, "_compute_rois", None)
        assert find_changed_regions(paths) == expected
        patch.chdir(tmp_path)
        assert find_changed_regions([os.path.relpath(path) for path in reversed(paths)]) == expected[::-1]
    shutil.copy(paths[3], paths[0])
    assert find_changed_regions(paths)[0].box is None


def test_whole_image_model_classifies_the_changed_region(run_cli, model, cat_path, tmp_path):
    small = MovingObject(cat_path, range(3), (0.2, 0.5, 0.15), (0.8, 0.5, 0.15))
    paths = save_frames(list(render_frames(make_background((960, 540)), 4, [small], noise=2)), tmp_path)
    verdicts = model.classify(paths, fixed_camera=True)
    assert [verdict.answer for verdict in verdicts] == ["cat", "cat", "cat", None]
    assert [verdict.box is None for verdict in verdicts] == [False, False, False, True]
    lines = run_cli("classify", tmp_path, "--fixed-camera", "--format", "jsonl").stdout.splitlines()
    assert list(map(json.loads, lines)) == [verdict.record() for verdict in verdicts]


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rules") / "yard.rules").write_text("classes yard { cat, cup, empty }")
    return path


@pytest.fixture(scope="module")
def model_directory(run_cli, rules, cat_path, example_directory, tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("fixed"), ["file,label,group"]
    for scene in range(10):
        label, image = [("cat", cat_path), ("cup", example_directory / "coffee.jpg")][scene % 2]
        paths = save_frames(render_burst(image, scene), root, f"{scene}-")
        rows += [f"{path},{label if index < 3 else 'empty'},{scene}" for index, path in enumerate(paths)]
    (root / "labels.csv").write_text("\n".join(rows))
    assert (
        run_cli("fit", rules, root / "labels.csv", "--output", root / "model", "--fixed-camera").exit_code
        == 0
    )
    return root / "model"


def test_fitted_model_uses_its_proposer_by_default(run_cli, model_directory, cat_path, tmp_path):
    save_frames(render_burst(cat_path, 20), tmp_path / "card")
    for _ in "run", "resumed":
        assert (
            run_cli(
                "classify", tmp_path / "card", "--model", model_directory, "-o", tmp_path / "out.jsonl"
            ).exit_code
            == 0
        )
        records = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
        assert [next(iter(record["top"])) for record in records] == ["cat"] * 3 + ["empty"] * 2
    assert records == [
        verdict.record() for verdict in hybrid.load(model_directory).classify(tmp_path / "card")
    ]


def test_watch_accepts_a_fixed_camera_model(model_directory, example_directory):
    [event] = [
        result
        for result in hybrid.watch(render_burst(example_directory / "coffee.jpg", 21), model_directory)
        if isinstance(result, Event)
    ]
    assert (event.first.frame, event.last.frame, next(iter(event.verdict.top))) == (0, 2, "cup")


def test_fitted_model_merges_simultaneous_objects_into_one_track(model_directory, cat_path):
    objects = [MovingObject(cat_path, range(5, 8), (x, 0.5, 0.2), (x, 0.6, 0.2)) for x in (0.2, 0.8)]
    *_, frame_result, event = hybrid.watch(render_frames(make_background(SIZE), 8, objects), model_directory)
    assert (len(frame_result.boxes), frame_result.tracks, event.track) == (2, [1, 1], 1)


def test_fitted_model_abstains_without_a_background(run_cli, model_directory, cat_path, tmp_path):
    model, frame = hybrid.load(model_directory), render_burst(cat_path, 0)[0]
    for verdict in model.classify([frame, frame, np.rot90(frame)]):
        assert (verdict.status, verdict.answer) == ("unknown", None)
        assert "no other frame shows this scene" in verdict.reasons[0].message
    with pytest.raises(UsageError, match="--fixed-camera"):
        model.predict_from_features(list(model.backbone.extract_features([frame])))
    result = run_cli(
        "classify", cat_path, "--model", model_directory, "--detections", tmp_path / "boxes.json"
    )
    assert (result.exit_code, "--fixed-camera" in result.stderr) == (2, True)


def test_fit_rejects_images_of_unrelated_scenes(rules, cat_path, tmp_path):
    for scene in range(4):
        save_frames([make_background(SIZE, scene)], tmp_path / ["cat", "cup"][scene % 2], str(scene))
    with pytest.raises(HybridError, match=r"4 of these 4 \w+ show a scene that no other does"):
        hybrid.fit(rules, tmp_path, fixed_camera=True)


def test_frame_without_change_can_get_only_a_static_class(model_directory, cat_path):
    model = hybrid.load(model_directory)
    assert model.learned.findings["still"] == ["empty"]
    moved = next(model.extract_features(render_burst(cat_path, 0)))
    before, after = model.predict_from_features(
        [moved, replace(moved, region=replace(moved.region, has_change=False))]
    )
    assert (before.answer, after.status) == ("cat", "unknown")
    assert "nothing changed" in after.reasons[0].message
