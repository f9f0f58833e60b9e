import os
from pathlib import Path

from hybrid.io.discovery import find_images
from hybrid.perception.encoders.backbone import Backbone, BackboneSpec


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_non_images_and_system_directories_are_skipped(tmp_path, monkeypatch):
    expected = ["A.JPG", "b/c/ü.heic", "b/d.jpg/e.TIF", "c.png"]
    ignored = ["._A.JPG", "Thumbs.db", "notes", "clip.avi", ".Trashes/501/x.jpg", "$RECYCLE.BIN/x.jpg"]
    create_files(tmp_path / "card", *reversed(expected), *ignored)
    monkeypatch.chdir(tmp_path)
    assert list(find_images("./card/")) == [f"./card/{name}" for name in expected]


def test_videos_and_raw_files_are_counted_in_warning(run_cli, image_directory):
    create_files(image_directory, "clip.AVI", "._clip.AVI", "day/shot.cr2", "notes.txt")
    result = run_cli("classify", image_directory, "--format", "jsonl")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 3)
    assert (
        result.stderr
        == f"Videos and raw files are not read: 2, such as {str(image_directory / 'clip.AVI')!r}.\n"
    )


def test_explicit_file_paths_are_yielded_unfiltered(tmp_path):
    create_files(tmp_path, "notes")
    paths = [tmp_path / "notes", tmp_path / "gone.jpg"]
    assert list(map(Path, find_images(paths))) == paths


def test_each_directory_is_visited_once_by_its_real_path(tmp_path):
    create_files(tmp_path, "card/real/a.jpg", "elsewhere/b.jpg")
    card = tmp_path / "card"
    (card / "real" / "loop").symlink_to(card)
    (card / "alias").symlink_to(card / "real")
    (card / "more").symlink_to(tmp_path / "elsewhere")
    (card / "self.jpg").symlink_to(card / "self.jpg")
    found = [os.path.relpath(path, card) for path in find_images([card, card / "real"])]
    assert found == ["real/a.jpg", "self.jpg", "more/b.jpg"]


def test_unlistable_directory_yields_error_record(tmp_path, monkeypatch):
    def deny_access(directory):
        raise PermissionError

    backbone = Backbone(BackboneSpec.from_name())
    with monkeypatch.context() as patch:  # file permissions do not apply to root
        patch.setattr(os, "scandir", deny_access)
        found = list(find_images(tmp_path))
    assert [result.error for result in backbone.extract_features(found)] == [
        "a directory that cannot be listed"
    ]
