"""Renders heat maps, and encodes images for display."""

import base64
import io
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from hybrid.arrays import Floats
from hybrid.errors import UsageError
from hybrid.io.images import ImageSource, read_image
from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import write_atomically
from hybrid.reporting.verdict_text import format_name

_MIN_SCALE_LOG_ODDS = 8.0
"""A map is divided by its maximum, or by this value if it is larger, so that noise stays dark."""
# RGBA colour ramp: no contribution is dark, a small one is transparent, and a large one is yellow.
_COLOUR_STOPS = (0, 0.3, 0.65, 1)
_COLOURS = np.array([(12, 16, 48, 165), (150, 40, 60, 30), (255, 110, 20, 105), (255, 236, 90, 150)])
_CREATOR = "hybrid explain"
_MAX_COLUMNS = 6


def render_overlay(cells: Floats, size: int) -> Image.Image:
    """Renders (H, W) log-odds as a `size` × `size` RGBA image, to be stretched over the input image."""
    scaled = Image.fromarray((cells / max(cells.max(), _MIN_SCALE_LOG_ODDS)).astype(np.float32))
    smooth = np.asarray(scaled.resize((size, size), Image.Resampling.BICUBIC))
    channels = [np.interp(smooth, _COLOUR_STOPS, channel) for channel in _COLOURS.T]
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


def encode_image(image: Image.Image, image_format: str, **options: object) -> bytes:
    """Returns `image` as a file in `image_format`. `options` are passed to Pillow's encoder."""
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def to_data_url(image: Image.Image, quality: int = 80) -> str:
    """Returns `image` as a WebP `data:` URL."""
    content = encode_image(image, "WEBP", quality=quality, method=2)
    return f"data:image/webp;base64,{base64.b64encode(content).decode()}"


def save_heat_maps(source: ImageSource, maps: Mapping[str, Floats], path: Path) -> None:
    """Writes one PNG with the image `source` and an overlay for each of `maps`, titled by its key.

    Raises:
        UsageError: `path` does not end in .png, or is an existing file other than an earlier heat map.
    """
    from matplotlib.figure import Figure

    if path.suffix.lower() != ".png":
        raise UsageError(f"{path}: heat maps are saved as PNG, so the name must end in .png")
    check_overwrite(path, lambda file: _CREATOR.encode() in file.read(256), f"was not written by {_CREATOR}")
    image = read_image(source, 400)
    tiles = {"": image} | {
        f"{format_name(name).replace('.', ' ')}  {cells.mean():+.1f}": Image.alpha_composite(
            image.convert("RGBA"), render_overlay(cells, 224).resize(image.size)
        )
        for name, cells in maps.items()
    }
    columns = min(len(tiles), _MAX_COLUMNS)
    rows, aspect_ratio = math.ceil(len(tiles) / columns), min(image.height / image.width, 2)
    figure = Figure((2.4 * columns, (2.4 * aspect_ratio + 0.3) * rows), layout="constrained")
    for number, (title, tile) in enumerate(tiles.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(tile)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": _CREATOR})
    write_atomically(path, content.getvalue())
