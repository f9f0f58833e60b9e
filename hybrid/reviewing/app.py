"""The review page as a Flask application."""

from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

import msgspec
from flask import Blueprint, Flask, Response, abort, render_template, request, send_file, send_from_directory
from werkzeug.exceptions import HTTPException

from hybrid import reporting
from hybrid.errors import HybridError
from hybrid.io.images import UnreadableImageError, read_image
from hybrid.language import RuleError
from hybrid.language.limits import MAX_BYTES
from hybrid.reporting.heatmaps import encode_image
from hybrid.reporting.records import escape_surrogates
from hybrid.reviewing import views
from hybrid.reviewing.history import ConflictError
from hybrid.reviewing.session import ReviewSession

ImageIndex = Annotated[int, msgspec.Meta(ge=0)]

PAGE_SIZE = 30
"""The number of images per queue request, and in the page's grid of five rows and six columns."""
_IMAGE_SIZES = {
    "small": 280,
    "large": 1000,
    "full": 6000,
}  # at 1,000, a 12-megapixel JPEG decodes at half size
# Explicit, because `mimetypes` reads the Windows registry, where `.js` may be `text/plain`.
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class DecisionRequest(msgspec.Struct):
    """A label for `images`; None deletes their decisions. `facts` and `revisions` are per image."""

    images: list[ImageIndex]
    label: Annotated[str, msgspec.Meta(max_length=100)] | None
    facts: dict[ImageIndex, dict[str, str]] = {}
    revisions: dict[ImageIndex, str] = {}
    tab: str = ""


class ExplainRequest(msgspec.Struct):
    """An image to explain, with `facts` that override those of the run."""

    image: ImageIndex
    facts: dict[str, str] = {}


class UndoRequest(msgspec.Struct):
    """Reverts the last step of `tab`. The response has the image's index in `queue`."""

    queue: str
    tab: str = ""


class ConfirmRequest(msgspec.Struct):
    """Confirms every decision that has no hashes."""

    tab: str = ""


class EditRequest(msgspec.Struct):
    """The editor's `text`, and the saved `base_text` that the edit started from."""

    text: str
    base_text: str | None = None


def create_app(session: ReviewSession, token: str) -> Flask:
    """Creates the review application.

    Args:
        session: The state that it serves.
        token: A secret URL prefix for every route, which excludes other users of this computer.

    Returns:
        A WSGI application that refuses other host names and cross-origin requests.
    """
    app = Flask(__name__, static_folder=None)
    app.config |= {"TRUSTED_HOSTS": ["127.0.0.1", "localhost"], "MAX_CONTENT_LENGTH": 2 * MAX_BYTES}
    app.register_blueprint(_create_image_blueprint(session), url_prefix=f"/{token}")
    app.register_blueprint(_create_rules_blueprint(session), url_prefix=f"/{token}/rules")

    @app.before_request
    def refuse_other_origins() -> None:
        origin = request.host_url.removesuffix("/")  # raises for a host name that is not trusted
        fetch_site = request.headers.get("Sec-Fetch-Site", "none")
        is_page_navigation = (
            request.endpoint == "images.render_page" and request.headers.get("Sec-Fetch-Dest") == "document"
        )
        if request.headers.get("Origin", origin) != origin or not (
            is_page_navigation or fetch_site in ("none", "same-origin")
        ):
            abort(403, "Requests from other pages are refused.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(HybridError)
    @app.errorhandler(msgspec.DecodeError)
    def handle_request_error(error: Exception) -> tuple[dict[str, str], int]:
        status_code = 404 if isinstance(error, UnreadableImageError) else 400
        return {"error": escape_surrogates(str(error))}, status_code

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> tuple[dict[str, str], int]:
        if error.code == 404:
            return {"error": "There is no such page. Open the address that `hybrid review` printed."}, 404
        return {"error": str(error.description)}, error.code or 500

    return app


def _create_image_blueprint(session: ReviewSession) -> Blueprint:
    blueprint, rows = Blueprint("images", __name__), session.results.rows

    def require_indices(*image_indices: int) -> None:
        if any(image_index >= len(rows) for image_index in image_indices):
            abort(404)

    def get_queue(name: str) -> Any:
        try:
            return session.get_queue(name)
        except LookupError:
            abort(404)

    @blueprint.get("/")
    def render_page() -> str:
        return render_template(
            "review.html",
            page_size=PAGE_SIZE,
            ood_label=views.format_ood_label(session).capitalize(),
            results_name=escape_surrogates(session.results.path.name),
            corrections_name=escape_surrogates(session.corrections.path.name),
        )

    @blueprint.get("/theme.css")
    def send_theme() -> Response:
        return send_file(Path(reporting.__file__).parent / "templates" / "theme.css", _MEDIA_TYPES["css"])

    @blueprint.get("/static/<name>.<any(js, css):suffix>")
    def send_asset(name: str, suffix: str) -> Response:
        return send_from_directory("static", f"{name}.{suffix}", mimetype=_MEDIA_TYPES[suffix])

    @blueprint.get("/labels.csv")
    def send_labels() -> Response:
        name = escape_surrogates(f"{session.results.path.stem}-labels.csv")
        return send_file(
            BytesIO(session.export_labels_csv()), "text/csv", as_attachment=True, download_name=name
        )

    @blueprint.get("/overview")
    def get_overview() -> dict[str, Any]:
        session.corrections.reload_if_changed()
        return views.build_overview(session)

    @blueprint.get("/queue")
    def get_queue_page() -> dict[str, Any]:
        """Returns the page that contains `index`, by default that of the first undecided image."""
        session.corrections.reload_if_changed()
        queue, index = get_queue(request.args.get("name", "")), request.args.get("index", type=int)
        queue_index = session.find_first_undecided(queue) if index is None else max(index, 0)
        start = queue_index - queue_index % PAGE_SIZE
        return {
            "size": len(queue),
            "index": queue_index,
            "start": start,
            "items": views.build_items(session, queue[start:][:PAGE_SIZE]),
        }

    @blueprint.get("/images/<int:image_index>/<any(small, large, full):size>")
    def send_image(image_index: int, size: str) -> Response:
        """Decodes and re-encodes the file, so that only image data is sent, whatever the results name."""
        require_indices(image_index)
        session.integrity.require_unchanged(rows[image_index])
        content = encode_image(
            read_image(session.results.get_source(rows[image_index]), _IMAGE_SIZES[size]), "JPEG", quality=88
        )
        return Response(content, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @blueprint.post("/explain")
    def explain_image() -> dict[str, Any]:
        body = _decode_body(ExplainRequest)
        require_indices(body.image)
        with session.rule_editor.compute_lock:
            return views.build_details(
                session.explain_image(body.image, body.facts), session.rule_editor.rules
            )

    @blueprint.post("/decide")
    def save_decision() -> tuple[dict[str, Any], int]:
        decision = _decode_body(DecisionRequest)
        require_indices(*decision.images, *decision.revisions)
        try:
            session.save_decision(
                decision.images, decision.label, decision.facts, decision.tab, decision.revisions
            )
        except ConflictError as error:
            return {
                "error": escape_surrogates(str(error)),
                "items": views.build_items(session, decision.images),
            }, 409
        return {
            "items": views.build_items(session, decision.images),
            "decided": len(session.corrections),
        }, 200

    @blueprint.post("/confirm")
    def confirm_decisions() -> dict[str, Any]:
        session.confirm_decisions(_decode_body(ConfirmRequest).tab)
        return {"items": [], "decided": len(session.corrections)}

    @blueprint.post("/undo")
    def undo_decision() -> dict[str, Any]:
        body = _decode_body(UndoRequest)
        queue = get_queue(body.queue)
        image_indices = session.undo_decision(body.tab)
        queue_index = queue.index(image_indices[0]) if image_indices and image_indices[0] in queue else None
        return {
            "items": views.build_items(session, image_indices),
            "decided": len(session.corrections),
            "index": queue_index,
        }

    return blueprint


def _create_rules_blueprint(session: ReviewSession) -> Blueprint:
    """The editor calls these routes in order of increasing cost: parse, verify, apply."""
    blueprint, editor = Blueprint("rules", __name__), session.rule_editor

    @blueprint.get("/text")
    def get_rule_text() -> dict[str, Any]:
        return {"text": editor.text, "path": escape_surrogates(str(editor.path))}

    @blueprint.post("/parse")
    def parse_rule_text() -> dict[str, Any]:
        try:
            editor.parse_text(_decode_body(EditRequest).text)
        except RuleError as error:
            return {"diagnostics": views.format_diagnostics(error.problems, editor.saved_rules.path)}
        return {"diagnostics": []}

    @blueprint.post("/verify")
    def verify_rule_text() -> dict[str, Any]:
        report = editor.verify_text(_decode_body(EditRequest).text)
        return {"ok": report.ok, "checkCount": len(report.checks), "diagnostics": views.format_checks(report)}

    @blueprint.post("/apply")
    def apply_rule_text() -> dict[str, Any]:
        editor.apply_text(_decode_body(EditRequest).text)
        return {"edited": editor.is_edited}

    @blueprint.post("/save")
    def save_rule_text() -> dict[str, Any]:
        edit = _decode_body(EditRequest)
        editor.save_text(edit.text, edit.base_text)
        return {"edited": editor.is_edited}

    return blueprint


def _decode_body[Body](body_type: type[Body]) -> Body:
    if not request.is_json:  # a cross-origin form cannot send this content type
        abort(415)
    return msgspec.json.decode(request.get_data(), type=body_type)
