"""Synthetic fixed-camera video with known ground-truth motion."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image


@dataclass(frozen=True)
class MovingObject:
    """An elliptical crop of an image that moves between two (x, y, height) triples, in frame fractions."""

    image_path: Path
    frames: range
    start: tuple[float, float, float] = (0.2, 0.55, 0.3)
    end: tuple[float, float, float] = (0.8, 0.55, 0.3)

    def get_position(self, frame: int) -> tuple[float, float, float]:
        """Returns the centre (x, y) and the height in frame `frame`."""
        fraction = self.frames.index(frame) / max(1, len(self.frames) - 1)
        x, y = (
            start + fraction * (end - start) for start, end in zip(self.start[:2], self.end[:2], strict=True)
        )
        return (
            x,
            y,
            1 / ((1 - fraction) / self.start[2] + fraction / self.end[2]),
        )  # apparent height at a constant approach speed


def make_background(size: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Returns a multi-scale noise texture in earth and grass colours, of `size` (width, height)."""
    rng = np.random.default_rng(seed)
    shapes = [(row_count, row_count * 16 // 9) for row_count in (4, 12, 36, 108)]
    layers = (11 * rng.normal(size=(*shape, 1)) + 3 * rng.normal(size=(*shape, 3)) for shape in shapes)
    detail = sum(cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)
    return (detail + np.array([110, 125, 85])).clip(0, 255).astype(np.uint8)


def render_frames(
    background: np.ndarray,
    frame_count: int,
    moving_objects: Sequence[MovingObject] = (),
    *,
    noise: float = 4,
    drift: float = 0.25,
    night: range = range(0),
    seed: int = 0,
) -> Iterator[np.ndarray]:
    """Yields frames with sensor noise, illumination drift, a timestamp overlay and infrared `night`."""
    rng, (height, width, _) = np.random.default_rng(seed), background.shape
    noise_field = rng.standard_normal((height + 64, width + 64, 3), np.float32) * noise
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].astype(np.float32)[..., None]
    infrared_falloff = 0.55 * np.exp(-(x**2 + (y - 0.3) ** 2) / 1.5)
    images = {
        moving_object.image_path: np.asarray(Image.open(moving_object.image_path).convert("RGB"))
        for moving_object in moving_objects
    }
    for index in range(frame_count):
        scene = background.astype(np.float32)
        for moving_object in moving_objects:
            if index in moving_object.frames:
                _paste_ellipse(scene, images[moving_object.image_path], *moving_object.get_position(index))
        if index in night:
            scene = np.repeat(scene @ np.float32([[0.6], [0.3], [0.1]]) * infrared_falloff, 3, axis=2)
        else:
            scene *= 1 + np.float32(drift * np.sin(index / 40)) * (1 + 0.4 * x)
        row_offset, column_offset = rng.integers(64, size=2)
        scene += noise_field[row_offset : row_offset + height, column_offset : column_offset + width] * (
            2 if index in night else 1
        )
        frame = scene.clip(0, 255).astype(np.uint8)
        timestamp = f"2026-05-01 06:{index // 60 % 60:02}:{index % 60:02}"
        cv2.putText(frame, timestamp, (width // 50, int(0.07 * height)), 0, height / 600, (255, 255, 255), 2)
        yield frame


def save_video(frames: Iterable[np.ndarray], path: Path, codec: str = "libx264", **options: str) -> Path:
    """Encodes `frames` at 25 frames per second, with container `options`, and returns `path`."""
    import av

    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, options={"preset": "veryfast"} if codec == "libx264" else {})
        context = stream.codec_context
        for index, pixels in enumerate(frames):
            if not index:
                context.height, context.width, _ = pixels.shape
                context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
                context.bit_rate = 0 if codec == "libx264" else 20 * pixels.size
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def save_frames(frames: Iterable[np.ndarray], directory: Path) -> Path:
    """Saves `frames` as numbered JPEG files, and returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(frames):
        Image.fromarray(pixels).save(directory / f"frame{index}.jpg", quality=85)
    return directory


def _paste_ellipse(scene: np.ndarray, image: np.ndarray, x: float, y: float, size: float) -> None:
    height, width, _ = scene.shape
    row_count, column_count, _ = image.shape
    scale = size * height / row_count
    transform = np.array(
        [[scale, 0, x * width - scale * column_count / 2], [0, scale, y * height - scale * row_count / 2]]
    )
    ellipse_mask = cv2.ellipse(
        np.zeros((row_count, column_count), np.uint8),
        ((column_count / 2, row_count / 2), (column_count, row_count), 0),
        1,
        -1,
    )
    inside = cv2.warpAffine(ellipse_mask, transform, (width, height), flags=cv2.INTER_NEAREST) > 0
    scene[inside] = cv2.warpAffine(image, transform, (width, height))[inside]
