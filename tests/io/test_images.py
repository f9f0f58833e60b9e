import io
import os
import struct
import zlib
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from hybrid.io.images import (
    Crop,
    UnreadableImageError,
    compute_digest,
    open_image,
    read_encoder_input,
    read_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")


@pytest.fixture(scope="module")
def cat(example_directory):
    with Image.open(example_directory / "cat.jpg") as image:
        return Image.fromarray(np.asarray(image))


def compute_mean_difference(source, image):
    """Returns the mean absolute difference of the two decoded images, in grey levels."""
    actual, expected = (np.asarray(read_image(item, 128), float) for item in (source, image))
    return np.abs(actual - expected).mean()


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_exif(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *[
            (image_format, "RGB")
            for image_format in ("PNG", "WEBP", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM", "GIF")
        ],
        *[("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "YCbCr"), ("PNG", "RGBA"), ("PNG", "P")],
    ],
)
def test_format_is_detected_from_content_not_suffix(cat, tmp_path, image_format, mode):
    path = tmp_path / "кошка 猫.JPG"
    path.write_bytes(encode_image(cat.convert(mode), image_format, compression="tiff_lzw"))
    assert compute_mean_difference(path, cat) < 2


def test_mpo_decodes_to_first_frame(cat):
    assert (
        compute_mean_difference(
            encode_image(cat, "MPO", save_all=True, append_images=[ImageOps.invert(cat)]), cat
        )
        < 2
    )


def test_rotated_heic_decodes_upright(cat):
    """The file is `examples/photos/cat.jpg`, stored rotated by 90 degrees with an orientation tag."""
    assert compute_mean_difference(Path(__file__).with_name("cat-turned.heic"), cat) < 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(cat, image_format, orientation):
    file = encode_image(cat.reduce(3), image_format, exif=make_exif(Orientation=orientation))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert (
        compute_mean_difference(file, upright)
        == compute_mean_difference(Image.open(io.BytesIO(file)), upright)
        == 0
    )


@pytest.mark.parametrize(
    ("image_format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_16_bit_pixels_are_scaled_not_clipped(cat, image_format, dtype):
    grey = cat.convert("L")
    image_16_bit = Image.fromarray((np.asarray(grey, np.uint16) * 257).astype(dtype))
    assert compute_mean_difference(encode_image(image_16_bit, image_format), grey) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_white(mode):
    file = encode_image(Image.new("RGBA", (40, 40), (255, 0, 0, 0)).convert(mode), "PNG")
    assert read_image(file, 8).getcolors() == [(64, (255, 255, 255))]


def test_valid_colour_profile_is_applied_and_corrupt_profile_ignored(cat):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    swapped = Image.merge("RGB", cat.split()[::-1])
    assert compute_mean_difference(encode_image(swapped, "PNG", icc_profile=red_is_blue), cat) < 1
    assert compute_mean_difference(encode_image(cat, "PNG", icc_profile=b"nonsense"), cat) == 0


def test_reduced_jpeg_decode_matches_full_decode(cat):
    file = encode_image(cat.resize((2001, 1333)), "JPEG")
    with open_image(file, 128) as decoded:
        assert decoded.image.width == 501
    assert compute_mean_difference(file, np.asarray(Image.open(io.BytesIO(file)))) < 2


def test_crop_box_uses_upright_coordinates_and_keeps_resolution(cat):
    large = cat.resize((2000, 1200))
    file = encode_image(large.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=make_exif(Orientation=6))
    assert compute_mean_difference(Crop(file, (0.5, 0.25, 0.1, 0.25)), large.crop((1000, 300, 1200, 600))) < 2
    assert compute_mean_difference(Crop(file, (-0.5, 0.5, 1, 1)), large.crop((0, 600, 1000, 1200))) < 2


@pytest.mark.parametrize(
    "convert_array",
    [
        lambda array: array / 255,
        lambda array: array.astype(np.float32),
        lambda array: array.astype(np.int64),
        lambda array: array.astype(np.uint16) * 257,
        lambda array: array.transpose(2, 0, 1),
    ],
)
def test_array_dtype_range_and_layout_are_normalized(cat, convert_array):
    assert compute_mean_difference(convert_array(np.asarray(cat)), cat) == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.full((8, 8), np.nan), "NaN"),
        (np.full((8, 8, 3), -2.1), "expected 0 to 1"),
        (np.zeros((8, 8, 7)), "shape"),
        (np.zeros((0, 8, 3)), "no pixels"),
        (None, "shape"),
        (Crop(np.zeros((8, 8)), (1.2, 0, 0.1, 0.1)), "is outside the image"),
        (b"hello", "not an image"),
        ("missing.jpg", "no such file"),
    ],
)
def test_invalid_input_error_names_cause(source, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        read_image(source, 64)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_truncated_file_is_rejected(cat, image_format):
    file = encode_image(cat, image_format)
    with pytest.raises(UnreadableImageError, match="cut off"):
        read_image(file[: len(file) * 2 // 3], 64)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableImageError, match="not a file"):
        compute_digest(tmp_path / "pipe.jpg")


@pytest.mark.parametrize("side", [14_143, 100_000])
def test_pixel_limit_is_enforced_from_header(side):
    file = bytearray(encode_image(Image.new("L", (1, 1)), "PNG"))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(UnreadableImageError, match="200 megapixels"):
        read_image(bytes(file), 64)


@given(
    image_format=st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "GIF"]),
    offset_fraction=st.floats(0, 1),
    noise=st.binary(),
)
def test_corrupt_file_decodes_or_raises_unreadable_image_error(cat, image_format, offset_fraction, noise):
    file = encode_image(
        cat.reduce(16), image_format, exif=make_exif(Orientation=6, DateTime="2016:05:01 10:00:00")
    )
    start = int(offset_fraction**3 * len(file))
    try:
        assert read_image(file[:start] + noise + file[start + len(noise) :], 16).mode == "RGB"
    except UnreadableImageError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [("2016:05:01 10:02:03", datetime(2016, 5, 1, 10, 2, 3)), ("0000:00:00 00:00:00", None)],
)
def test_capture_time_is_read_from_exif(cat, timestamp, expected):
    with open_image(encode_image(cat, "JPEG", exif=make_exif(DateTime=timestamp)), 64) as decoded:
        assert decoded.capture_time == expected


def test_decoded_image_has_no_metadata(cat):
    assert read_image(encode_image(cat, "JPEG", exif=make_exif(Orientation=6, Make="Reconyx")), 64).info == {}


def test_pixel_digest_ignores_metadata_but_not_pixels(cat):
    files = encode_image(cat, "PNG"), encode_image(cat, "PNG", exif=make_exif(Make="Reconyx"))
    untagged, tagged, mirrored = (read_encoder_input(item, 32) for item in (*files, ImageOps.mirror(cat)))
    assert compute_digest(files[0]) != compute_digest(files[1])
    assert untagged.pixel_digest == tagged.pixel_digest != mirrored.pixel_digest


def test_digest_depends_on_content_and_box(example_directory, cat):
    path = example_directory / "cat.jpg"
    assert compute_digest(path) == compute_digest(path.read_bytes())
    sources = [
        path,
        Crop(path, (0, 0, 0.5, 0.5)),
        cat,
        ImageOps.mirror(cat),
        np.zeros((2, 8)),
        np.zeros((8, 2)),
    ]
    assert len(set(map(compute_digest, sources))) == len(sources)
