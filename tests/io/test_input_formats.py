"""Tensors, JPEG files without an end marker, HEIC without its decoder, and EXIF date formats."""

import io
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile

from hybrid.io.images import UnreadableImageError, compute_digest, open_image, read_image

JPEG_OPTIONS = [
    {},
    {"optimize": True, "subsampling": 0},
    {"restart_marker_blocks": 2},
    {"progressive": True},
    {"progressive": True, "restart_marker_rows": 1},
]


@pytest.fixture(scope="module")
def image(example_directory):
    return read_image(example_directory / "cat.jpg", 1000)


def encode_jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_float_tensor_equals_source_image(image, dtype, requires_grad):
    tensor = torch.tensor(np.asarray(image), dtype=dtype).permute(2, 0, 1).requires_grad_(requires_grad)
    assert compute_digest(tensor) == compute_digest(image)
    actual = np.asarray(read_image(tensor / 255, 1000), int)
    assert np.abs(actual - np.asarray(image)).max() <= 1


def test_each_tensor_of_batch_equals_source_image(image):
    batch = torch.tensor(np.asarray(image)).permute(2, 0, 1).expand(2, -1, -1, -1)
    assert [read_image(tensor, 64) for tensor in batch] == [read_image(image, 64)] * 2


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_without_end_marker_equals_complete_file(image, mode, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_jpeg(image.convert(mode), exif=exif, comment=b"\xff\xda\xff\xd9", **options)
    for missing_byte_count in 1, 2:
        for size in 32, 1000:
            assert read_image(content[:-missing_byte_count], size) == read_image(content, size)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_truncated_jpeg_is_rejected_unless_all_pixels_are_present(image, options):
    content = encode_jpeg(image.resize((48, 32)), **options)
    expected, accepted_lengths = read_image(content, 64), []
    for length in range(len(content)):
        try:
            actual = read_image(content[:length], 64)
        except UnreadableImageError:
            continue
        assert actual == expected, length
        accepted_lengths.append(length)
    assert len(content) - 4 <= accepted_lengths[0] <= len(content) - 2


def test_heic_error_names_missing_extra(example_directory):
    code = """
import sys
sys.modules["pillow_heif"] = None
from hybrid.io.images import read_image
for path in sys.argv[1:]:
    print(read_image(path, 8).mode)
"""
    paths = [example_directory / "cat.jpg", Path(__file__).with_name("cat-turned.heic")]
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert result.stdout == "RGB\n"
    assert re.search(r'UnreadableImageError: HEIC files need .* pip install "\.\[heic\]"', result.stderr)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024/05/17", "2024-05-17"),
        ("2024:05:06", "2024-05-06"),
        ("2024/05/06 10:02:03", "2024-05-06 10:02:03"),
        ("2024.5.6 1:02 PM", "2024-05-06 13:02"),
        ("2024:05:06:10:02:03", "2024-05-06 10:02:03"),
        (" 2024:05:06 10:02:03\0junk", "2024-05-06 10:02:03"),
        ("2024:05:06 10:02:03 camera 4", "2024-05-06 10:02:03"),
        ("2024:05:06 00:02:03 AM", "2024-05-06 00:02:03"),
        ("2024-05-06T10:02:03.5+02:00", "2024-05-06 10:02:03"),
        ("20240506 100203", "2024-05-06 10:02:03"),
        ("Mon May  6 10:02:03 2024", "2024-05-06 10:02:03"),
        ("17/05/2024 10:02", "2024-05-17 10:02"),
        ("05/17/2024 10:02", "2024-05-17 10:02"),
        ("05/06/2024 10:02", None),
        ("2024:13:06 10:02:03", None),
        ("2024/05", None),
        ("10:02:03", None),
        ("    :  :     :  :  ", None),
    ],
)
def test_exif_dates_are_read_unless_ambiguous(image, text, expected):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = text
    with open_image(encode_jpeg(image, exif=exif), 8) as decoded:
        actual = decoded.capture_time
    assert actual == (expected and datetime.fromisoformat(expected))
