"""Decodes a file, a PIL image, an array or a tensor to an upright sRGB image."""

import hashlib
import io
import math
import os
import re
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hybrid.errors import HybridError
from hybrid.io.capture_time import read_capture_time
from hybrid.io.jpeg import restore_end_marker

if TYPE_CHECKING:
    from torch import Tensor

type Box = tuple[float, float, float, float]
"""Left, top, width and height, as fractions of the upright image."""
type ImageFile = str | os.PathLike[str] | bytes
"""A path, or the content of a file."""
type ImageInput = ImageFile | Image.Image | NDArray[Any] | Tensor

FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)
MAX_PIXELS = 200_000_000
MAX_BYTES = 2_000_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF", "JPEG2000", "PPM")

_HEIF_HEADER = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_SERIAL_DECODE_PIXELS = 25_000_000  # larger images are decoded one at a time, to bound memory
_decode_lock = threading.Lock()
_JPEG_OVERSAMPLING = 1.5  # the minimum ratio of decoded to requested size, which prevents aliasing
_ORIENTATION_TRANSFORMS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Crop:
    """A region of an image, such as a detector's box."""

    image: ImageInput
    box: Box


type ImageSource = ImageInput | Crop


class UnreadableImageError(HybridError):
    """An input is not an image, or is corrupt or truncated."""


def read_image(source: ImageSource, size: int) -> Image.Image:
    """Decodes `source` and downscales it to at most `size` pixels per side, keeping its aspect ratio.

    Raises:
        UnreadableImageError: `source` cannot be decoded.
    """
    with open_image(source, size) as decoded:
        width, height = decoded.size
        scale = min(1, size / max(width, height))
        return decoded.resize_region((max(1, round(width * scale)), max(1, round(height * scale))))


@dataclass(frozen=True)
class EncoderInput:
    """The square sRGB image that an encoder receives, and the capture time of its source."""

    image: Image.Image
    capture_time: datetime | None

    @property
    def pixel_digest(self) -> str:
        """The SHA-256 of the pixels, as stored in records. A change of metadata does not affect it."""
        return hashlib.sha256(self.image.tobytes()).hexdigest()


def read_encoder_input(source: ImageSource, size: int) -> EncoderInput:
    """Decodes `source` and resizes it to `size` × `size` pixels, ignoring its aspect ratio.

    Raises:
        UnreadableImageError: `source` cannot be decoded.
    """
    with open_image(source, size) as decoded:
        return EncoderInput(decoded.resize_region((size, size)), decoded.capture_time)


def get_source_path(source: ImageSource) -> str | None:
    """Returns the path of the file that `source` comes from, or None if it has none."""
    image = _as_crop(source).image
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)
    return os.fsdecode(path) if path else None


def compute_digest(source: ImageSource) -> str:
    """Returns the SHA-256 of a file's bytes or an in-memory image's pixels, and of the crop box.

    Raises:
        UnreadableImageError: `source` cannot be read.
    """
    crop = _as_crop(source)
    with _translate_errors():
        if isinstance(crop.image, str | os.PathLike | bytes):
            with _open_file(crop.image) as file:
                digest = hashlib.file_digest(file, "sha256")
        else:
            image = _load_in_memory_image(crop.image)
            header = (
                image.mode,
                image.size,
                image.getpalette(),
                _get_orientation(image),
                _get_colour_metadata(image),
            )
            digest = hashlib.sha256(repr(header).encode())
            digest.update(image.tobytes())
    if crop.box != FULL_IMAGE_BOX:
        digest.update(repr(crop.box).encode())
    return digest.hexdigest()


def read_file_bytes(path: str) -> bytes:
    """Returns the undecoded content of an image file. Raises `UnreadableImageError`."""
    with _translate_errors(), _open_file(path) as file:
        return file.read()


@dataclass(frozen=True)
class DecodedImage:
    """An upright image before colour conversion, and the requested `region` of it in pixels."""

    image: Image.Image
    region: tuple[float, float, float, float]
    profile: bytes | None
    capture_time: datetime | None

    @property
    def size(self) -> tuple[float, float]:
        left, top, right, bottom = self.region
        return right - left, bottom - top

    def resize_region(self, size: tuple[int, int]) -> Image.Image:
        """Returns the region at `size` in sRGB, with transparency composited on white."""
        image = self.image.resize(size, Image.Resampling.BICUBIC, self.region, reducing_gap=3)
        if image.mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", size, "white"), image).convert("RGB")
        transform = _build_srgb_transform(self.profile, image.mode) if self.profile else None
        image = transform.apply(image) if transform else image.convert("RGB")
        image.info = {}  # a saved copy must not be rotated twice, or leak its GPS location
        return image


@contextmanager
def open_image(source: ImageSource, size: int) -> Iterator[DecodedImage]:
    """Decodes `source` at the lowest resolution that suffices for an output of `size` pixels per side.

    Raises:
        UnreadableImageError: `source` cannot be decoded.
    """
    crop = _as_crop(source)
    with _translate_errors():
        box = _clip_box(crop.box)
        if not isinstance(crop.image, str | os.PathLike | bytes):
            yield _normalize_image(_load_in_memory_image(crop.image), box)
            return
        side = math.ceil(_JPEG_OVERSAMPLING * size / min(box[2:]))
        with _open_file(crop.image) as file, _decode_file(file, side) as image:
            yield _normalize_image(image, box)


@contextmanager
def _decode_file(file: io.BufferedReader | io.BytesIO, min_side: int) -> Iterator[Image.Image]:
    """Decodes `file`. A JPEG is decoded at a reduced scale, with sides of at least `min_side`."""
    formats = _prepare_pillow()
    with _open_image(file, formats) as image:
        _check_size(*image.size)
        image.draft(None, (min_side, min_side))
        with _decode_lock if image.width * image.height > _SERIAL_DECODE_PIXELS else nullcontext():
            try:
                image.load()
            except OSError as error:
                if image.format not in ("JPEG", "MPO"):
                    raise
                load_error = error
            else:
                yield image
                return
    file.seek(0)
    with _decode_lock:  # the check decodes at full size
        if (content := restore_end_marker(file.read())) is None:
            raise load_error
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            image.draft(None, (min_side, min_side))
            yield image


def _open_image(file: io.BufferedReader | io.BytesIO, formats: list[str]) -> Image.Image:
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError as error:
        file.seek(0)
        if "HEIF" not in formats and _HEIF_HEADER.match(file.read(12)):
            raise UnreadableImageError(
                'HEIC files need the heic extra: run pip install ".[heic]" in a clone of hybrid'
            ) from error
        raise


def _as_crop(source: ImageSource) -> Crop:
    return source if isinstance(source, Crop) else Crop(source, FULL_IMAGE_BOX)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableImageError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image, or in a format that cannot be read") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # decoders raise many exception types on corrupt data
        os_message = error.strerror if isinstance(error, OSError) else None
        raise UnreadableImageError(
            os_message.lower() if os_message else f"corrupt or cut off ({error})".strip()
        ) from error


@cache
def _prepare_pillow() -> list[str]:
    """Returns those of `FORMATS` that Pillow supports. Others stay disabled: EPS would run Ghostscript."""
    with suppress(ModuleNotFoundError):  # an extra, since its wheels are under the GPL
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    Image.init()
    # Pillow's own limit is below ours, and its warnings about invalid metadata omit the file name.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
    return [name for name in FORMATS if name in Image.OPEN]


def _open_file(file: ImageFile) -> io.BufferedReader | io.BytesIO:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    status = Path(file).stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe could block forever
        raise UnreadableImageError(
            "a directory that cannot be listed" if stat.S_ISDIR(status.st_mode) else "not a file"
        )
    if not status.st_size:
        raise UnreadableImageError("the file is empty")
    if status.st_size > MAX_BYTES:
        raise UnreadableImageError(f"larger than the limit of {MAX_BYTES // 10**9} GB")
    return Path(file).open("rb")


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise UnreadableImageError("the image has no pixels")
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _clip_box(box: Box) -> Box:
    left, top = max(box[0], 0), max(box[1], 0)
    width, height = min(box[0] + box[2], 1) - left, min(box[1] + box[3], 1) - top
    if not (width > 0 and height > 0):
        raise UnreadableImageError(f"the box {list(box)} is outside the image")
    return left, top, width, height


def _convert_to_array(pixels: Any) -> NDArray[Any]:
    if hasattr(pixels, "is_floating_point"):  # a torch tensor, recognised without importing torch
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
    return np.asarray(pixels)


def _load_in_memory_image(image: Any) -> Image.Image:
    if not isinstance(image, Image.Image):
        return _from_array(_convert_to_array(image))
    _check_size(*image.size)
    with _decode_lock:  # the caller may have passed one lazily loaded image twice
        image.load()
        image.getexif()
    return image


def _from_array(array: NDArray[Any]) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = np.moveaxis(array, 0, 2)  # torch's channels-first layout
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or array.shape[2:] in {(1,), (3,), (4,)}):
        raise UnreadableImageError(
            f"expected numbers of shape (H, W) or (H, W, 3), not {array.dtype} {array.shape}"
        )
    _check_size(*array.shape[:2])
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            raise UnreadableImageError("the pixels hold NaN or infinity")
        is_16_bit = array.dtype.kind == "u" and array.itemsize == 2
        white_level = 65535 if is_16_bit else 1 if array.dtype.kind in "bf" and high < 1.01 else 255
        if low < -0.01 * white_level or high > 1.01 * white_level:
            raise UnreadableImageError(
                f"the pixels run from {low:g} to {high:g}; expected 0 to 1, or 0 to 255"
            )
        scaled = np.multiply(array, 255 / white_level, dtype=np.float32)
        array = np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _normalize_image(image: Image.Image, box: Box) -> DecodedImage:
    image.load()  # first, since Pillow applies a TIFF's orientation on load
    transform, profile = _ORIENTATION_TRANSFORMS.get(_get_orientation(image)), image.info.get("icc_profile")
    capture_time = read_capture_time(image)
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        image = _from_array(pixels.clip(0, 65535).astype(np.uint16) if image.mode == "I" else pixels)
    elif image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if transform is not None:
        image = image.transpose(transform)
    left, top, width, height = box
    right, bottom = min(left + width, 1), min(top + height, 1)
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    return DecodedImage(image, region, profile, capture_time)


def _get_colour_metadata(image: Image.Image) -> tuple[object, ...]:
    return image.info.get("transparency"), image.info.get("icc_profile")


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # corrupt metadata does not affect the pixels
        return 1


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers also ignore a profile that is corrupt or for another mode
        return None
