"""Clusters images by their features, so that a class which the model lacks forms its own cluster."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from hybrid.batch.journal import Journal
from hybrid.errors import HybridError
from hybrid.perception.encoders.backbone import Backbone, ImageFeatures
from hybrid.perception.encoders.backends import Features
from hybrid.pipeline.regions.jobs import ExtractionJob

MIN_COSINE_SIMILARITY = 0.4
"""The minimum mean cosine similarity at which two clusters are merged."""
MIN_CLUSTER_SIZE = 3
_BATCH_SIZE = 2000


def cluster_features(features: Features, center: Features) -> list[list[int]]:
    """Clusters feature vectors by batched average linkage (UPGMA; Sokal and Michener, 1958).

    Each vector x is mapped to u = unit(unit(x) - center). The similarity of clusters A and B is the mean of
    u_a · u_b over all pairs. In each batch, a vector joins the most similar existing cluster if that
    similarity is at least `MIN_COSINE_SIMILARITY`; the others are linked among themselves.

    Args:
        features: Shape (N, D).
        center: Shape (D,). The mean of the training features, which is the component common to all
            images.

    Returns:
        The row indices of each cluster with at least `MIN_CLUSTER_SIZE` members. The largest cluster
        comes first, and members are sorted by descending similarity to their cluster's mean.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    points = _normalize_rows(_normalize_rows(features) - center)
    clusters: list[list[int]] = []
    means = np.empty((0, points.shape[1]), points.dtype)
    unclustered = np.empty(0, np.intp)

    def assign_to_clusters(indices: Sequence[int]) -> list[int]:
        """Adds `indices` to the existing clusters, and returns those that match none."""
        if not clusters:
            return list(indices)
        similarities, unassigned = points[indices] @ means.T, list[int]()
        for index, cluster_index, max_similarity in zip(
            indices, similarities.argmax(1), similarities.max(1), strict=True
        ):
            (clusters[cluster_index] if max_similarity >= MIN_COSINE_SIMILARITY else unassigned).append(index)
        return unassigned

    for start in range(0, len(points), _BATCH_SIZE):
        # Unclustered images are retried with the next batch.
        indices = np.array(
            assign_to_clusters(
                [*unclustered[-_BATCH_SIZE:].tolist(), *range(start, min(start + _BATCH_SIZE, len(points)))]
            )
        )
        if len(indices) < MIN_CLUSTER_SIZE:
            unclustered = indices
            continue
        distances = squareform((1 - points[indices] @ points[indices].T).clip(0), checks=False)
        assignments = fcluster(linkage(distances, "average"), 1 - MIN_COSINE_SIMILARITY, "distance")
        sizes = np.bincount(assignments)
        new_clusters = [
            indices[assignments == cluster_id].tolist()
            for cluster_id in np.flatnonzero(sizes >= MIN_CLUSTER_SIZE)
        ]
        clusters, unclustered = clusters + new_clusters, indices[sizes[assignments] < MIN_CLUSTER_SIZE]
        means = np.vstack([means, *(points[cluster].mean(0) for cluster in new_clusters)])

    def sort_by_centrality(cluster: list[int]) -> list[int]:
        return [
            cluster[rank] for rank in np.argsort(-points[cluster] @ points[cluster].mean(0), kind="stable")
        ]

    return sorted(map(sort_by_centrality, clusters), key=len, reverse=True)


def load_cached_features(
    jobs: Sequence[ExtractionJob], backbone: Backbone, results_path: Path
) -> Iterator[ImageFeatures | None]:
    """Reads features from the journal that `classify --output` wrote beside the results.

    Args:
        jobs: The images or crops.
        backbone: The encoder whose features are required.
        results_path: The `--output` file of the run.

    Yields:
        The features of each job, or None if they are not in the journal or the file has changed.
    """
    path = results_path.with_name(f"{results_path.name}.resume") / "journal.sqlite"
    journal = None
    if path.is_file():
        with suppress(HybridError):  # a running `classify` may have locked it
            journal = Journal(path, backbone.identity)
    if journal is None:
        yield from [None] * len(jobs)
        return
    with closing(journal):
        yield from map(journal.get_cached_features, jobs)


def load_features(
    jobs: Sequence[ExtractionJob], backbone: Backbone, results_path: Path
) -> Iterator[ImageFeatures]:
    """Reads features from the journal, and extracts those that it lacks.

    Args:
        jobs: The images or crops.
        backbone: The encoder whose features are required.
        results_path: The `--output` file of the run.

    Returns:
        The features of each job, in order.
    """
    cached = list(load_cached_features(jobs, backbone, results_path))
    missing = (job.get_source() for job, entry in zip(jobs, cached, strict=True) if entry is None)
    extracted = backbone.extract_features(missing, cache=True)
    return (entry or next(extracted) for entry in cached)


def _normalize_rows(vectors: Features) -> Features:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
