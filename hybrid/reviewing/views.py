"""Builds the JSON responses of the review page, with all text formatted."""

from collections.abc import Sequence
from typing import Any

from hybrid.datasets.labels import OOD_LABEL
from hybrid.datasets.starter_rules import DEFAULT_ROOT_CLASS
from hybrid.errors import HybridError
from hybrid.explanation import Explanation
from hybrid.explanation.counterfactuals import format_fact_value
from hybrid.language import Diagnostic, Rules
from hybrid.reporting.explanation_text import build_sections
from hybrid.reporting.heatmaps import render_overlay, to_data_url
from hybrid.reporting.terminal import format_percent
from hybrid.reporting.verdict_text import format_headline, format_name, format_reason
from hybrid.reviewing.results import ResultRow
from hybrid.reviewing.session import ReviewSession
from hybrid.verdict import Verdict
from hybrid.verification import VerificationReport
from hybrid.verification.results import format_statement

_MAX_DISPLAYED_CLUSTERS = 100
_MAX_DISPLAYED_CHECKS = 50
_REPLACED_VERDICT: dict[str, Any] = {
    "status": "error",
    "answer": None,
    "headline": "replaced",
    "probability": "",
    "reasons": ["Another image has taken this path since the run. Classify it again."],
    "top": [],
}


def format_ood_label(session: ReviewSession) -> str:
    """Returns a title for `OOD_LABEL` that is distinct from "none of the three closest classes"."""
    root = session.rule_editor.rules.taxonomy.root
    # "No thing" would be chosen for empty frames, which are a class of their own.
    return "none of my classes" if root == DEFAULT_ROOT_CLASS else f"no {format_name(root)}"


def build_overview(session: ReviewSession) -> dict[str, Any]:
    """Returns the queues with their sizes, and the labels that can be chosen."""
    results, taxonomy = session.results, session.rule_editor.rules.taxonomy
    new_labels = session.get_new_labels()
    answers = sorted(results.by_answer.items(), key=lambda item: -len(item[1]))
    clusters = None if session.clusters is None else session.clusters[:_MAX_DISPLAYED_CLUSTERS]
    names = dict.fromkeys(
        [*taxonomy.names[1:], *session.rule_editor.saved_rules.taxonomy.names[1:], *new_labels]
    )
    return {
        "uncertainCount": len(results.uncertain_indices),
        "imageCount": len(results.rows),
        "answers": [
            {
                "queue": f"answer:{name}",
                "title": format_headline(results.rows[indices[0]]),
                "size": len(indices),
            }
            for name, indices in answers
        ],
        "clusters": clusters
        and [
            {"queue": f"cluster:{number}", "size": len(members), "previewIds": members[:3]}
            for number, members in enumerate(clusters)
        ],
        "extractedCount": session.extracted_count,
        "decided": len(session.corrections),
        "unconfirmedCount": len(session.decisions.list_unconfirmed()),
        "labels": [
            {"label": name, "title": f"{'some ' * (name in taxonomy.members)}{format_name(name)}"}
            for name in names
        ]
        + [{"label": OOD_LABEL, "title": format_ood_label(session)}],
        "newLabels": new_labels,
    }


def build_items(session: ReviewSession, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Returns the verdict and the decision of each record."""
    traits, normalize_label = session.rule_editor.rules.traits, session.build_label_normalizer()

    def build_item(index: int) -> dict[str, Any]:
        row = session.results.rows[index]
        is_replaced = session.integrity.is_replaced(row)
        decision = None if is_replaced else session.get_decision(index)
        unconfirmed = None if is_replaced else session.decisions.find_unconfirmed(row)
        return {
            "id": index,
            "input": row.input,
            "verdict": _REPLACED_VERDICT if is_replaced else _format_verdict(row),
            "changedBox": None if session.results.boxes_are_crops or is_replaced else row.box,
            "label": decision and normalize_label(decision["label"]),
            "unconfirmedLabel": unconfirmed and normalize_label(unconfirmed["label"]),
            "revision": session.get_revision(index),
            "facts": {name: cell for name, cell in (decision or {}).items() if cell and name in traits},
        }

    return list(map(build_item, indices))


def build_details(explanation: Explanation, rules: Rules) -> dict[str, Any]:
    """Returns an explanation with its variables. Raises `HybridError` if the image is unreadable."""
    verdict = explanation.verdict
    if verdict.status == "error":
        raise HybridError(f"This image cannot be read: {verdict.reasons[0].message}.")
    contributions = {contribution.trait: contribution for contribution in explanation.seen}

    def build_variable(name: str, values: Sequence[Any]) -> dict[str, Any]:
        contribution = contributions.get(name)
        return {
            "name": name,
            "values": [
                format_fact_value(value) for value in sorted(values, key=lambda value: value is not True)
            ],
            "predictedValue": contribution and format_fact_value(contribution.value),
            "confidence": contribution
            and format_percent(1 - contribution.seen if contribution.value is False else contribution.seen),
            "heatmapName": contribution
            and (name if isinstance(contribution.value, bool) else f"{name}.{contribution.value}"),
        }

    return {
        "verdict": _format_verdict(verdict),
        "cropBox": explanation.close_up,
        "subject": explanation.subject,
        "sections": list(build_sections(explanation, rules).items()),
        "variables": [build_variable(*variable) for variable in {**rules.traits, **rules.contexts}.items()],
        "heatmaps": {
            name: to_data_url(render_overlay(cells, 56)) for name, cells in explanation.heat.items()
        },
    }


def format_diagnostics(diagnostics: Sequence[Diagnostic], main_file: str) -> list[dict[str, Any]]:
    """Formats parse errors as failed checks. Only lines of `main_file` are marked in the editor."""
    return [
        {
            "status": "failed",
            "title": f"line {diagnostic.line}"
            if diagnostic.file == main_file
            else f"{diagnostic.file}:{diagnostic.line}",
            "message": f"{diagnostic.message}{'; ' * bool(diagnostic.hint)}{diagnostic.hint}",
            "quotes": [f"{diagnostic.text_before}{diagnostic.offending_text}{diagnostic.text_after}"],
            "lines": [diagnostic.line] if diagnostic.file == main_file else [],
        }
        for diagnostic in diagnostics[:_MAX_DISPLAYED_CHECKS]
    ]


def format_checks(report: VerificationReport) -> list[dict[str, Any]]:
    """Formats the failures, then the warnings, then the file's own claims that hold."""
    notable = [check for check in report.checks if check.statement or check.status != "passed"]
    notable.sort(key=lambda check: (check.ok, check.status == "passed"))
    return [
        {
            "status": check.status,
            "title": check.title,
            "message": check.message,
            "quotes": [format_statement(statement) for statement in check.blame],
            "lines": check.lines or ([check.statement.origin.line] if check.statement else []),
        }
        for check in notable[:_MAX_DISPLAYED_CHECKS]
    ]


def _format_verdict(verdict: ResultRow | Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "answer": verdict.answer,
        "headline": format_headline(verdict),
        "probability": "" if verdict.probability is None else format_percent(verdict.probability),
        "reasons": [format_reason(reason) for reason in verdict.reasons],
        "top": [{"label": name, "p": p, "percent": format_percent(p)} for name, p in verdict.top.items()],
    }
