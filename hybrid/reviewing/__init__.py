"""A local web page for reviewing verdicts."""

import logging
import secrets
import shlex
import webbrowser
from pathlib import Path
from threading import Event, Thread

from waitress.server import create_server

from hybrid.errors import HybridError
from hybrid.io.discovery import PathLike
from hybrid.perception.encoders.weights import DEFAULT_BACKBONE
from hybrid.pipeline.model import Model, load
from hybrid.pipeline.regions.registry import RegionChoice, format_region_options
from hybrid.reviewing.app import create_app
from hybrid.reviewing.session import ReviewSession

__all__ = ["review"]

logger = logging.getLogger(__name__)

_LOOPBACK_ADDRESS = "127.0.0.1"
_THREAD_COUNT = 8  # more than the six connections of a browser, so that a save never waits for a proof


def review(
    results: PathLike,
    model: Model | None = None,
    *,
    rules: PathLike | None = None,
    corrections: PathLike | None = None,
    photos: PathLike | None = None,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    port: int = 0,
    browser: bool = True,
) -> None:
    """Prints the page's address, and serves it until interrupted.

    Args:
        results: JSON Lines or CSV from `classify`.
        model, rules, regions, fixed_camera: As they were given to `classify`. The editor saves to `rules`.
        corrections: The CSV file for decisions; for `results.jsonl`, by default `results-corrections.csv`.
        photos: The directory that relative paths in the results start from.
        port: A port on the loopback interface; by default any that is free.
        browser: Whether to open the page in a browser.

    Raises:
        HybridError: If the results are invalid or from another model, or the port is in use.
    """
    rules_path, corrections_path, image_root = (
        None if path is None else Path(path) for path in (rules, corrections, photos)
    )
    model = (model or load()).with_regions(regions, fixed_camera)
    session = ReviewSession(Path(results), model, rules_path, corrections_path, image_root)
    token = secrets.token_urlsafe(16)
    try:
        server = create_server(
            create_app(session, token), host=_LOOPBACK_ADDRESS, port=port, threads=_THREAD_COUNT
        )
    except OSError as error:
        raise HybridError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
        ) from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a page of thumbnails is not an overload
    address, stop = f"http://{_LOOPBACK_ADDRESS}:{server.effective_port}/{token}/", Event()
    logger.info("Decisions are saved at once to %s. Press Ctrl+C to stop.", session.corrections.path)
    if not any(row.digest for row in session.results.rows):
        logger.warning(
            "%s has no `digest` field, so an image that was replaced since the run may go unnoticed. "
            "If another card was copied to these paths, classify it first.",
            results,
        )
    print(address, flush=True)
    if browser:
        Thread(target=webbrowser.open, args=[address], daemon=True).start()
    clustering_thread = Thread(target=session.find_clusters, args=[stop], daemon=True)
    clustering_thread.start()
    try:
        server.run()
    finally:
        stop.set()
        server.close()
        clustering_thread.join(timeout=2)
    _log_refit_hint(session, model)


def _log_refit_hint(session: ReviewSession, model: Model) -> None:
    if not session.corrections:
        return
    logger.info("\n%s images have a decision. To learn from them:", f"{len(session.corrections):,}")
    if new_labels := session.get_new_labels():
        logger.info("  add %s to `classes` in a rule file of your own, then", ", ".join(new_labels))
    logger.info("  %s", format_refit_command(session, model))


def format_refit_command(session: ReviewSession, model: Model) -> str:
    """Returns a `hybrid fit` command that adds the corrections, with the options of the model's fit."""
    fitted = model.learned
    arguments = [
        "hybrid",
        "fit",
        str(session.rule_editor.fit_rules_path),
        "FIRST_IMAGES",
        str(session.corrections.path),
    ]
    # Decisions on boxes are saved as cropped copies, so only those on frames need the run's own proposer.
    arguments += format_region_options(
        session.proposer.name if session.proposer.compares_frames else fitted.regions
    )
    arguments += ["--independent"] * fitted.independent
    arguments += ["--backbone", fitted.backbone.name] * (fitted.backbone.name != DEFAULT_BACKBONE)
    return shlex.join([*arguments, "--risk", f"{fitted.risk:g}", "--output", "NEW_MODEL"])
