"""Generates an initial rule file from image labels."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybrid.datasets.labels import FILE_COLUMNS, LABEL_COLUMNS, OOD_LABEL, LabelMatcher, make_label_key
from hybrid.errors import HybridError
from hybrid.io.discovery import IMAGE_EXTENSIONS, PathLike, find_images, to_path_list
from hybrid.io.tables import is_blank, read_table, unescape_cell
from hybrid.io.text import normalize_name
from hybrid.language import parse_rules
from hybrid.language.identifiers import UniqueNameGenerator, to_identifier

DEFAULT_ROOT_CLASS = "thing"

_GROUP_PREFIX = re.compile(r"some\s+(?=\S)", re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"(?<=\S)[\s_-]+(?=\S)")
_TEMPLATE = """\
# A first rule file. `hybrid fit` takes it as it stands; run `hybrid verify` after each edit.

classes {root} {{
{members}
  ...  # anything else: keep this, so that a stranger need not be one of the above
}}

# For a trail camera, have a class of empty frames too. Without one, they get the names of small animals.

# Put classes that belong together in a group, and a doubtful photo can still get the group's name:
#   my_group {{ {first}, {second}, ... }}

# Say what each class shows, always or with a probability:
#   trait my_trait
#   rule {first} -> my_trait @ 0.9
#   rule {second} -> not my_trait

# Say what is more common than the rest:
#   prior {first} 5
"""


def generate_starter_rules(sources: PathLike | Iterable[PathLike]) -> str:
    """Generates rules with one class for each class directory, or each label in a CSV file.

    Spellings that differ in case, spaces or hyphens are one class. A label `some bird` declares a group.

    Args:
        sources: Directories of class directories, and tables with a label column.

    Returns:
        The text of the rule file.

    Raises:
        HybridError: There are fewer than two classes, or a label has no distinct identifier.
    """
    labels = Counter(label for source in to_path_list(sources) for label in _iter_labels(Path(source)))
    keys = {
        label: _make_class_key(label)
        for label in sorted(labels, key=lambda label: (normalize_name(label), label))
    }
    keys = {label: key for label, key in keys.items() if make_label_key(label) != make_label_key(OOD_LABEL)}
    generate_name, names, counts = UniqueNameGenerator(), dict[str, str](), Counter[str]()
    for label, key in keys.items():
        if key not in names:
            names[key] = generate_name(_strip_group_prefix(label))
        counts[names[key]] += labels[label]

    classes = list(
        dict.fromkeys(names[key] for label, key in keys.items() if label == _strip_group_prefix(label))
    )
    groups = [name for name in names.values() if name not in classes]
    other_leaf_names = {normalize_name(f"other_{group}") for group in groups}
    classes = [name for name in classes if normalize_name(name) not in other_leaf_names]
    if len(classes) < 2:
        raise HybridError(
            f"a model needs at least two classes, and these images have {', '.join(classes) or 'none'}; "
            "pass a directory of class directories, or a table with labels"
        )
    used_keys = {make_label_key(name) for name in names.values()}
    root = next(
        name
        for name in iter(lambda: generate_name(DEFAULT_ROOT_CLASS), "")
        if not _is_root_name_taken(name, used_keys)
    )

    width = max(map(len, classes))
    members = [f"  {name:{width}}  # {counts[name]:,} photo{'s' * (counts[name] > 1)}" for name in classes]
    members += [f"  {name} {{ ... }}  # move its members in here" for name in groups]
    text = _TEMPLATE.format(root=root, members="\n".join(members), first=classes[0], second=classes[1])

    matcher = LabelMatcher(parse_rules(text))
    for label, key in keys.items():
        if normalize_name((matched_name := matcher.find_label(label)) or "") != normalize_name(names[key]):
            colliding_label = next((other for other in keys if names[keys[other]] == matched_name), None)
            reason = (
                f"differs from {colliding_label!r} only in its signs"
                if colliding_label
                else f"would not match {to_identifier(label)}"
            )
            raise HybridError(f"the label {label!r} {reason}; spell it with letters and digits")
    return text


def _iter_labels(source: Path) -> Iterator[str]:
    """Yields the label of each image in `source`."""
    if not source.is_dir() and source.suffix.lower() not in IMAGE_EXTENSIONS:
        with read_table(source, known_columns=(*FILE_COLUMNS, *LABEL_COLUMNS)) as table:
            column = table.require_column(*LABEL_COLUMNS)
            yield from (unescape_cell(cells[column]) for _, cells in table if not is_blank(cells[column]))
        return
    for path in find_images(source):
        directory, separator, _ = os.path.relpath(path, source).partition(os.sep)
        if not separator:
            raise HybridError(
                f"{path}: this image has no label; move it to a directory named after its class"
            )
        yield directory


def _strip_group_prefix(label: str) -> str:
    return label[match.end() :] if (match := _GROUP_PREFIX.match(label)) else label


def _make_class_key(label: str) -> str:
    return _WORD_SEPARATOR.sub("", normalize_name(_strip_group_prefix(label).strip()))


def _is_root_name_taken(root: str, used_keys: set[str]) -> bool:
    return not used_keys.isdisjoint(map(make_label_key, (root, f"other_{root}")))
