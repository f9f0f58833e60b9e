import codecs
import csv
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from hybrid.batch.run import Run


def parse_records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_command_and_api_give_equal_records(run_cli, model, image_directory):
    result = run_cli("classify", image_directory, "--format", "jsonl", "--given", "region=europe")
    assert result.exit_code == 0
    assert parse_records(result) == [
        verdict.record() for verdict in model.classify([image_directory], given={"region": "europe"})
    ]
    assert [record["answer"] for record in parse_records(result)] == ["cat", None, None]


def test_answer_is_independent_of_file_format(model, example_directory, tmp_path):
    cat = Image.open(example_directory / "cat.jpg")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    cat.rotate(180).save(tmp_path / "turned.JPG", exif=exif)
    cat.save(tmp_path / "stereo.mpo", save_all=True, append_images=[cat.rotate(90)])
    for mode, name in ("CMYK", "print.jpg"), ("RGBA", "alpha.png"), ("P", "palette.gif"), ("RGB", "web.webp"):
        cat.convert(mode).save(tmp_path / name)
    Image.fromarray(np.asarray(cat.convert("L"), np.uint16) * 257).save(tmp_path / "deep.tif")
    assert [verdict.answer for verdict in Run(model, tmp_path)] == ["cat"] * 7


def test_records_include_capture_time(run_cli, example_directory, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.DateTime] = "2024:05:17 21:03:44"
    cat = Image.open(example_directory / "cat.jpg")
    cat.save(tmp_path / "dated.jpg", exif=exif)
    cat.save(tmp_path / "undated.png")
    lines = parse_records(run_cli("classify", tmp_path, "--format", "jsonl"))
    assert [record.get("taken") for record in lines] == ["2024-05-17 21:03:44", None]
    rows = csv.DictReader(io.StringIO(run_cli("classify", tmp_path, "--format", "csv").stdout))
    assert [row["taken"] for row in rows] == ["2024-05-17 21:03:44", ""]


def test_unreadable_files_get_error_records_and_the_run_continues(run_cli, image_directory):
    (image_directory / "0000-cut.jpg").write_bytes((image_directory / "0000.jpg").read_bytes()[:2000])
    (image_directory / "0000-empty.jpg").touch()
    (image_directory / "0000-text.png").write_text("no image")
    result = run_cli("classify", image_directory / "gone.jpg", image_directory, "--format", "jsonl")
    assert result.exit_code == 1
    assert [record["status"] for record in parse_records(result)] == ["error"] * 4 + ["known"] + [
        "unknown"
    ] * 2
    causes = ["no such file", "cut off", "empty", "not an image"]
    for cause, record, message in zip(
        causes, parse_records(result)[:4], result.stderr.splitlines(), strict=True
    ):
        assert cause in record["reasons"][0]["message"]
        assert message == f"{record['input']}: {record['reasons'][0]['message']}"


@pytest.mark.parametrize("output_format", ["table", "jsonl", "csv", "megadetector"])
def test_invalid_utf8_and_control_characters_in_paths_are_escaped(model, image_directory, output_format):
    try:
        (image_directory / "0000.jpg").rename(image_directory / os.fsdecode(b"caf\xe9 \x1b[2J.jpg"))
    except OSError:
        pytest.skip("this file system takes only Unicode names")
    Run(model, image_directory).save(output := image_directory / "out", output_format)
    assert "xe9 " in (text := output.read_text(encoding="utf-8"))
    assert output_format == "csv" or "\x1b" not in text


def test_csv_escapes_a_path_that_resembles_a_formula(run_cli, image_directory, monkeypatch):
    monkeypatch.chdir(image_directory)
    shutil.copy("0000.jpg", "=1+1,x.jpg")
    [row] = csv.DictReader(io.StringIO(run_cli("classify", "=1+1,x.jpg", "--format", "csv").stdout))
    assert (row["input"], row["answer"]) == ("'=1+1,x.jpg", "cat")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--given", "regoin=europe"], "did you mean region?"),
        (["--min-confidence", "0.5"], "needs --detections"),
        (["--output", "."], "is a directory"),
    ],
)
def test_invalid_option_exits_with_status_2(run_cli, image_directory, options, message):
    result = run_cli("classify", image_directory, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_directory_without_images_exits_with_status_1(run_cli, tmp_path):
    result = run_cli("classify", tmp_path)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"No images in {tmp_path}")


def test_progress_callback_counts_images(model, image_directory):
    calls = []
    assert len(list(Run(model, image_directory, progress=lambda *call: calls.append(call)))) == 3
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(("name", "hint"), [("card.XLSX", ".csv"), ("card.html", "--report")])
def test_unsupported_output_suffix_is_rejected(run_cli, image_directory, tmp_path, name, hint):
    result = run_cli("classify", image_directory, "--output", tmp_path / name)
    assert result.exit_code == 2
    assert hint in result.stderr
    assert not list(tmp_path.glob("card.*"))


def test_missing_input_does_not_replace_existing_output(run_cli, image_directory, tmp_path):
    output = tmp_path / "results.csv"
    run_cli("classify", image_directory, "--output", output)
    finished = output.read_bytes()
    result = run_cli("classify", tmp_path / "unplugged", "--output", output)
    assert (result.exit_code, output.read_bytes()) == (1, finished)
    assert "unplugged: no such file" in result.stderr


def test_a_csv_file_starts_with_a_byte_order_mark_and_a_pipe_does_not(run_cli, image_directory, tmp_path):
    (image_directory / "0000.jpg").rename(image_directory / "élan.jpg")
    piped = run_cli("classify", image_directory, "--format", "csv").stdout_bytes
    assert piped.startswith(b"input,")
    run_cli("classify", image_directory, "--output", tmp_path / "saved.csv")
    with (tmp_path / "redirected.csv").open("wb") as file:
        subprocess.run(
            [sys.executable, "-m", "hybrid", "classify", image_directory, "--format", "csv"],
            stdout=file,
            check=True,
        )
    assert (tmp_path / "saved.csv").read_bytes() == codecs.BOM_UTF8 + piped
    assert (tmp_path / "redirected.csv").read_bytes().startswith(codecs.BOM_UTF8 + b"input,")


def test_records_hold_the_sha256_of_the_file(run_cli, image_directory):
    for options in ([], ["--fixed-camera"]):
        for record in parse_records(run_cli("classify", image_directory, "--format", "jsonl", *options)):
            assert record["digest"] == hashlib.sha256(Path(record["input"]).read_bytes()).hexdigest()
