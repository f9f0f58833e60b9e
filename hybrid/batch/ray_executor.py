"""Feature extraction on a Ray cluster. File contents are sent to the workers, so they need no shared disk."""

import logging
import os
import socket
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hybrid.errors import HybridError, UsageError
from hybrid.io.images import UnreadableImageError, read_file_bytes
from hybrid.perception.encoders.backbone import Backbone, BackboneSpec, ImageFeatures
from hybrid.pipeline.regions.jobs import ExtractFunction, ExtractionJob

_FILES_PER_TASK = 8
_TASKS_PER_CORE = 2  # one running, one in transfer
_MAX_RETRIES = 5
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_cluster(address: str, backbone: Backbone) -> Iterator[ExtractFunction]:
    """Connects to a running Ray cluster. It never starts one.

    Args:
        address: `host:port`, `ray://host:port` or `auto`.
        backbone: Each worker loads a backbone with the same specification, weights directory and device.

    Yields:
        A function that extracts features on the cluster.

    Raises:
        UsageError: Ray is not installed, or `address` is malformed.
        HybridError: The cluster is unreachable.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise Ray replaces 127.0.0.1 with the address of the interface that routes to a public DNS server.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError as error:
        raise UsageError('--ray needs Ray: run pip install ".[ray]" in a clone of hybrid') from error
    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            _check_reachable(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise HybridError(f"Cannot join a Ray cluster at {address}: {error}") from error
    try:
        yield partial(_extract_on_cluster, backbone)
    finally:
        if owns_connection:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails fast, since Ray would retry a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise UsageError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}")
    socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()


def _extract_on_cluster(backbone: Backbone, jobs: Sequence[ExtractionJob]) -> Generator[ImageFeatures]:
    import ray

    gpu_count = int((backbone.device or "").startswith("cuda"))
    task = ray.remote(num_cpus=1, num_gpus=gpu_count, max_calls=0, max_retries=_MAX_RETRIES)(_extract_batch)
    weights_directory = backbone.weights_directory and backbone.weights_directory.resolve()
    # Not `map_prefetched`: the number of pending tasks must follow the size of an autoscaling cluster.
    pending: deque[Any] = deque()
    try:
        for start in range(0, len(jobs), _FILES_PER_TASK):
            files = _read_files(jobs[start : start + _FILES_PER_TASK])
            pending.append(task.remote(backbone.spec, weights_directory, backbone.device, files))
            while len(pending) > _TASKS_PER_CORE * ray.cluster_resources().get("CPU", 1):
                yield from ray.get(pending.popleft())
        while pending:
            yield from ray.get(pending.popleft())
    except ray.exceptions.RayError as error:
        cause = str(getattr(error, "cause", error)).strip()
        raise HybridError(f"The Ray cluster failed: {cause}") from error


def _read_files(jobs: Sequence[ExtractionJob]) -> list[tuple[ExtractionJob, bytes] | ImageFeatures]:
    read_cached = cache(read_file_bytes)  # a file with several boxes is read once
    files: list[tuple[ExtractionJob, bytes] | ImageFeatures] = []
    for job in jobs:
        try:
            files.append((job, read_cached(job.path)))
        except UnreadableImageError as error:
            files.append(ImageFeatures(job.path, error=str(error)))
    return files


_get_worker_backbone = cache(Backbone)  # one instance per worker process


def _extract_batch(
    spec: BackboneSpec,
    weights_directory: Path | None,
    device: str | None,
    files: list[tuple[ExtractionJob, bytes] | ImageFeatures],
) -> list[ImageFeatures]:
    extract = _get_worker_backbone(spec, weights_directory, device).extract_image_features
    return [
        file if isinstance(file, ImageFeatures) else extract(file[0].get_source(file[1]), file[0].path)
        for file in files
    ]
