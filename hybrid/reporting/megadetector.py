"""Verdicts in MegaDetector's batch format, which Timelapse and other camera-trap tools open.

The format is described at https://lila.science/megadetector-output-format.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TextIO

from hybrid.language.statements import Rules
from hybrid.reporting.records import escape_surrogates, format_json_line
from hybrid.verdict import Verdict

type Json = dict[str, Any]

_FORMAT_VERSION = "1.6"
_ANIMAL_CATEGORY_ID = "1"
_UNKNOWN_CATEGORY_ID = "0"


def write_image_verdicts(
    verdicts: Iterable[Verdict], stream: TextIO, rules: Rules, base_directory: str | None
) -> None:
    """Writes one detection per image, with a box that covers the whole image.

    Args:
        verdicts: Consumed lazily.
        stream: The destination.
        rules: Their taxonomy defines the classification categories.
        base_directory: If given, paths are written relative to it.
    """
    category_ids = _assign_category_ids(rules)

    def build_image_entry(verdict: Verdict) -> Json:
        path = PurePath(verdict.input)
        file = escape_surrogates((path.relative_to(base_directory) if base_directory else path).as_posix())
        if verdict.status == "error":
            return _build_failure_entry(file, verdict)
        # No detector ran. With confidence 1, no detection threshold filters the image out.
        detection = {"category": _ANIMAL_CATEGORY_ID, "conf": 1.0, "bbox": [0.0, 0.0, 1.0, 1.0]}
        return {"file": file, "detections": [detection | _build_classification(verdict, category_ids)]}

    _write_document(
        {"detection_categories": {_ANIMAL_CATEGORY_ID: "animal"}},
        map(build_image_entry, verdicts),
        stream,
        rules,
    )


def write_box_verdicts(
    verdicts: Iterable[Verdict], stream: TextIO, rules: Rules, document: Json, entries: Mapping[str, Json]
) -> None:
    """Writes a detector's document, with its classifications replaced by the verdicts.

    Args:
        verdicts: The verdicts on the detector's boxes.
        stream: The destination.
        rules: Their taxonomy defines the classification categories.
        document: The detector's parsed output.
        entries: The element of `document["images"]` for each `Verdict.input`.
    """
    category_ids = _assign_category_ids(rules)
    classifications: dict[tuple[int, tuple[float, ...]], Json] = {}
    unlisted_entries = []
    for verdict in verdicts:
        if verdict.input not in entries:
            unlisted_entries.append(_build_failure_entry(escape_surrogates(verdict.input), verdict))
        elif verdict.box and verdict.status != "error":
            classifications[id(entries[verdict.input]), tuple(verdict.box)] = _build_classification(
                verdict, category_ids
            )

    def generate_image_entries() -> Iterator[Json]:
        for image in document["images"]:
            detections = [
                {key: value for key, value in detection.items() if key not in ("classifications", "reasons")}
                | classifications.get((id(image), tuple(detection["bbox"])), {})
                for detection in image.get("detections") or ()
            ]
            yield image | {"detections": detections} if detections else image
        yield from unlisted_entries

    _write_document(document, generate_image_entries(), stream, rules)


def _assign_category_ids(rules: Rules) -> dict[str, str]:
    return {name: str(index) for index, name in enumerate(rules.taxonomy.answers, 1)}


def _build_classification(verdict: Verdict, category_ids: Mapping[str, str]) -> Json:
    """Lists only the answer: other tools use the first entry as the label, whatever its confidence."""
    reasons = {"reasons": [reason.message for reason in verdict.reasons]} if verdict.reasons else {}
    if verdict.answer is None or verdict.probability is None:
        return {"classifications": [[_UNKNOWN_CATEGORY_ID, 1.0]], **reasons}
    return {"classifications": [[category_ids[verdict.answer], round(verdict.probability, 4)]], **reasons}


def _build_failure_entry(file: str, verdict: Verdict) -> Json:
    return {"file": file, "failure": verdict.reasons[0].message, "detections": None}


def _write_document(document: Json, images: Iterable[Json], stream: TextIO, rules: Rules) -> None:
    category_ids, lineage = _assign_category_ids(rules), rules.taxonomy.lineage
    header = {key: value for key, value in document.items() if key != "images"} | {
        "info": {"format_version": _FORMAT_VERSION, **document.get("info", {}), "classifier": "hybrid"},
        "classification_categories": {_UNKNOWN_CATEGORY_ID: "unknown"}
        | {key: name for name, key in category_ids.items()},
        "classification_category_descriptions": {_UNKNOWN_CATEGORY_ID: "unknown"}
        | {key: ";".join(lineage[name]) for name, key in category_ids.items()},
    }
    stream.write(format_json_line(header).removesuffix("}\n") + ',"images":[\n')
    stream.writelines(("," if index else " ") + format_json_line(image) for index, image in enumerate(images))
    stream.write("]}\n")
