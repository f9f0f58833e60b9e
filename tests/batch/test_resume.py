import io
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import hybrid
from hybrid.batch.journal import Journal
from hybrid.batch.resume import open_resumable_output
from hybrid.batch.run import Run
from hybrid.errors import HybridError, UsageError

IMAGE_COUNT = 130
# One thread, so that even a fast machine is still extracting features when it is killed.
SINGLE_THREADED_MAIN = (
    "import hybrid.cli; from hybrid.perception.encoders.onnx_backend import OnnxInt8Backend; "
    "OnnxInt8Backend.thread_count = 1; hybrid.cli.main()"
)


def run_uninterrupted(model, input_directory, output_format="jsonl", **options):
    Run(model, input_directory, **options).write(stream := io.StringIO(), output_format)
    return stream.getvalue()


def save_run(model, input_directory, output, **options):
    """Returns the number of images whose features were extracted."""
    calls = []
    Run(model, input_directory, progress=lambda *call: calls.append(call), **options).save(output)
    return len(calls)


@pytest.fixture(scope="module")
def large_run(model, write_test_images, tmp_path_factory):
    input_directory = write_test_images(tmp_path_factory.mktemp("card"), IMAGE_COUNT)
    return input_directory, run_uninterrupted(model, input_directory)


def test_killed_run_resumes_to_identical_output(model, large_run, tmp_path):
    input_directory, expected = large_run
    output, journal = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume" / "journal.sqlite"
    for size in 0, 100_000:  # during the journal's setup, and in mid-run
        with subprocess.Popen(
            [sys.executable, "-c", SINGLE_THREADED_MAIN, "classify", input_directory, "-o", output]
        ) as run:
            while run.poll() is None and not (journal.exists() and journal.stat().st_size >= size):
                time.sleep(0.002)
            time.sleep(0.1 if size else 0)
            run.kill()
        assert run.returncode == -signal.SIGKILL
        assert not output.exists()
    assert 0 < save_run(model, input_directory, output) < IMAGE_COUNT
    assert output.read_text() == expected


def test_run_resumes_after_disk_full_error(model, run_cli_process, large_run, tmp_path):
    input_directory, expected = large_run
    output = tmp_path / "out.jsonl"
    limit = (400_000, 400_000)
    process = run_cli_process(
        "classify",
        input_directory,
        "-o",
        output,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith(f"Cannot write {output}")
    assert save_run(model, input_directory, output) < IMAGE_COUNT
    assert output.read_text() == expected


@pytest.mark.parametrize("step", ["rename", "replace"])
def test_interrupt_during_final_rename_loses_no_features(model, image_directory, tmp_path, monkeypatch, step):
    save_run(model, image_directory, output := tmp_path / "out.jsonl")
    original_method = getattr(Path, step)

    def move_then_interrupt(path, target):
        moved = original_method(path, target)
        if output in (path, target):
            raise KeyboardInterrupt
        return moved

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, step, move_then_interrupt)
        save_run(model, image_directory, output, given={"hooves": True})
    assert save_run(model, image_directory, output, given={"hooves": True}) == 0
    assert output.read_text() == run_uninterrupted(model, image_directory, given={"hooves": True})


@pytest.mark.parametrize(
    ("name", "output_format"), [("a.CSV", "csv"), ("a.json", "megadetector"), ("a.txt", "table")]
)
def test_second_run_processes_only_new_images(model, image_directory, tmp_path, name, output_format):
    assert save_run(model, image_directory, output := tmp_path / name) == 3
    shutil.copy(image_directory / "0000.jpg", image_directory / "0001-new.jpg")
    assert save_run(model, image_directory, output) == 1
    assert output.read_text(encoding="utf-8-sig") == run_uninterrupted(model, image_directory, output_format)


def test_changed_image_is_detected_despite_same_size_and_mtime(model, image_directory, tmp_path):
    cat, rocket = (image_directory / "0000.jpg").read_bytes(), (image_directory / "0002.jpg").read_bytes()
    (image_path := image_directory / "0000.jpg").write_bytes(cat.ljust(50_000))
    save_run(model, image_directory, output := tmp_path / "out.jsonl")
    before, status = output.read_text(), image_path.stat()
    image_path.write_bytes(rocket.ljust(50_000))
    os.utime(image_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert save_run(model, image_directory, output) == 1
    assert before != output.read_text() == run_uninterrupted(model, image_directory)


def test_changed_given_recomputes_verdicts_and_backs_up_output(model, image_directory, tmp_path):
    save_run(model, image_directory, output := tmp_path / "out.jsonl")
    before = output.read_text()
    assert save_run(model, image_directory, output) == 0
    assert [path.name for path in tmp_path.glob("*.jsonl")] == ["out.jsonl"]
    assert save_run(model, image_directory, output, given={"hooves": True}) == 0
    assert before != output.read_text() == run_uninterrupted(model, image_directory, given={"hooves": True})
    assert (tmp_path / "out.1.jsonl").read_text() == before


def test_features_from_other_encoder_are_not_reused(model, image_directory, tmp_path):
    save_run(model, image_directory, output := tmp_path / "out.jsonl")
    assert save_run(hybrid.load(device="cpu"), image_directory, output) == 3


def test_foreign_or_edited_output_is_not_overwritten(model, image_directory, tmp_path):
    (output := tmp_path / "out.csv").write_text("field notes")
    with pytest.raises(UsageError, match="not written by hybrid"):
        save_run(model, image_directory, output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["card", "out.csv"]

    output.write_text("")
    save_run(model, image_directory, output)
    output.write_text(edited := output.read_text().replace("cat", "lynx"))
    with pytest.raises(UsageError, match="has been changed"):
        save_run(model, image_directory, output)
    assert output.read_text() == edited


def test_file_created_during_run_is_backed_up(model, image_directory, tmp_path):
    output = tmp_path / "out.csv"
    Run(model, image_directory, progress=lambda *_: output.write_text("field notes")).save(output)
    assert (tmp_path / "out.1.csv").read_text() == "field notes"


@pytest.mark.parametrize("offset", [0, 4100, -100])  # the header, a page of the tree, a row's features
def test_corrupt_journal_is_logged_and_rebuilt(model, image_directory, tmp_path, caplog, offset):
    save_run(model, image_directory, output := tmp_path / "out.jsonl")
    content = bytearray((journal := tmp_path / "out.jsonl.resume" / "journal.sqlite").read_bytes())
    content[offset : offset + 16] = b"\xff" * 16
    journal.write_bytes(content)
    assert save_run(model, image_directory, output) > 0
    assert f"{journal} is corrupt" in caplog.text
    assert output.read_text() == run_uninterrupted(model, image_directory)


def test_concurrent_runs_cannot_share_output(model, image_directory, tmp_path):
    (resume_directory := tmp_path / "out.jsonl.resume").mkdir()
    with (
        closing(Journal(resume_directory / "journal.sqlite", "")),
        pytest.raises(HybridError, match="another run"),
    ):
        save_run(model, image_directory, tmp_path / "out.jsonl")


def test_device_output_is_written_not_replaced(model, image_directory):
    assert save_run(model, image_directory, os.devnull) == 3
    assert Path(os.devnull).is_char_device()


def test_csv_without_byte_order_mark_is_not_backed_up(model, image_directory, tmp_path):
    with open_resumable_output(output := tmp_path / "out.csv", model.backbone.identity) as (stream, _):
        stream.write(run_uninterrupted(model, image_directory, "csv"))
    save_run(model, image_directory, output)
    assert [path.name for path in tmp_path.glob("*.csv")] == ["out.csv"]
    assert output.read_text(encoding="utf-8").startswith("\ufeffinput,")
