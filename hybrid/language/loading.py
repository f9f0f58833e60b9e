"""Loads a rule file and its includes."""

import errno
import os
import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath

from hybrid.io.file_signatures import identify_binary_format
from hybrid.language.assembly import assemble_rules
from hybrid.language.diagnostics import Diagnostic, RuleError, SourceFile
from hybrid.language.identifiers import STATEMENT_KEYWORDS, Token, UniqueNameGenerator
from hybrid.language.limits import MAX_BYTES, MAX_RULES
from hybrid.language.parser import Node, StatementSpan, parse_statement, split_statements
from hybrid.language.statements import Rules

_SIZE_LIMIT_MESSAGE = f"rules may take {MAX_BYTES // 2**20} MB at most, includes counted"


def read_rules(path: str | os.PathLike[str]) -> Rules:
    """Reads a rule file and its includes.

    Args:
        path: The path of the main file.

    Returns:
        The resolved rules.

    Raises:
        RuleError: With all diagnostics, if a file is unreadable or invalid, or the rules are empty.
    """
    name = os.fspath(path)
    try:
        text = read_text(name)
    except OSError as error:
        message = f"cannot read the rule file: {error.strerror}"
        raise RuleError([Diagnostic(_get_diagnostic_code(error), name, 0, 0, message)]) from None
    rules = parse_rules(text, name)
    require_statements(rules)
    return rules


def require_statements(rules: Rules) -> None:
    """Raise `RuleError` if `rules` are empty: no statement but `confidence` and `include`, in any file."""
    if rules == Rules(confidence=rules.confidence):
        message = "the rule file is empty: it declares no classes, traits or rules"
        raise RuleError([Diagnostic("empty", rules.path or "<rules>", 0, 0, message)])


def ensure_rules(rules: Rules | str | os.PathLike[str]) -> Rules:
    """Returns `rules` unchanged if it is a `Rules`, and otherwise `read_rules(rules)`."""
    return rules if isinstance(rules, Rules) else read_rules(rules)


def parse_rules(text: str, path: str | os.PathLike[str] = "<rules>") -> Rules:
    """Parses the text of a rule file.

    Args:
        text: The content of the file.
        path: The name used in diagnostics. Includes are relative to its directory.

    Returns:
        The resolved rules.

    Raises:
        RuleError: With all diagnostics, if the text or an include is invalid.

    >>> parse_rules("trait hooves, horns\\nrule horns -> hooves").rules[0].formula
    Implies(premise=Has(trait='horns', values=(True,)), conclusion=Has(trait='hooves', values=(True,)))
    """
    directory = Path(path).parent
    loader = _Loader(
        lambda name: read_text(directory / name), lambda name: os.path.realpath(directory / name)
    )
    return loader.load_rules(os.fspath(path), text)


def parse_sources(sources: Mapping[str, str]) -> Rules:
    """Parses rules without accessing the file system.

    Args:
        sources: File texts, keyed as in `Rules.sources`. The first is the main file.

    Returns:
        The resolved rules.

    Raises:
        RuleError: If a text is invalid or includes a file that is not in `sources`.
    """

    def read_source(name: str) -> str:
        if name not in sources:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return sources[name]

    return _Loader(read_source, str).load_rules(*next(iter(sources.items())))


def portable_sources(rules: Rules) -> dict[str, str]:
    """Renames the source files of `rules` so that they can be stored in one directory.

    Only the paths in `include` statements change, so every statement keeps its line number.

    Returns:
        The text of each file, keyed by its new name, with the main file first.
    """
    generate_name = UniqueNameGenerator()
    names = {name: f"{generate_name(PurePath(name).stem[:50])}.rules" for name in rules.sources}
    texts = {}
    for name, text in rules.sources.items():
        source = SourceFile(name, name, text, name != rules.path, [])
        segments, copied_until = [], 0
        for span in split_statements(source):
            if span.keyword == "include" and (target := _parse_include_target(span)):
                segments += [
                    text[copied_until : target.start],
                    f'"{names[_resolve_include_name(target, source, rules.path)]}"',
                ]
                copied_until = target.end
        texts[names[name]] = "".join([*segments, text[copied_until:]])
    return texts


class _Loader:
    def __init__(self, read_source: Callable[[str], str], identify_file: Callable[[str], Hashable]) -> None:
        """Both callbacks take a path relative to the main file's directory."""
        self._read_source = read_source
        self._identify_file = identify_file
        self._diagnostics: list[Diagnostic] = []
        self._sources: dict[str, str] = {}
        self._first_names: dict[Hashable, str] = {}
        self._include_stack: dict[Hashable, Iterator[StatementSpan]] = {}  # outermost file first
        self._byte_count = 0
        self._is_complete = True

    def load_rules(self, path: str, text: str) -> Rules:
        self._path = path
        main_file = self._open_source(self._identify_file(PurePath(path).name), path, path, text)
        statements: list[StatementSpan] = []
        rule_count = 0
        while self._include_stack:
            for span in next(reversed(self._include_stack.values())):
                if span.keyword == "include":
                    self._process_include(span)
                    break
                if span.keyword not in STATEMENT_KEYWORDS:
                    # Report the error now, so that a file in another format is rejected early.
                    parse_statement(span)
                statements.append(span)
                rule_count += span.keyword == "rule"
                if rule_count > MAX_RULES:
                    message = f"there are more than {MAX_RULES:,} rules, which is the limit"
                    hint = "join rules that have the same premise with `and`"
                    span.source.report_diagnostic(
                        span.start, span.start + len("rule"), "limit", message, hint
                    )
                    raise main_file.make_error()
            else:
                self._include_stack.popitem()
        return replace(
            assemble_rules(main_file, statements, is_complete=self._is_complete),
            path=path,
            sources=self._sources,
        )

    def _open_source(self, identity: Hashable, name: str, path: str, text: str) -> SourceFile:
        self._byte_count += len(text.encode(errors="replace"))
        if self._byte_count > MAX_BYTES:
            raise RuleError([Diagnostic("limit", path, 0, 0, _SIZE_LIMIT_MESSAGE)])
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        source = SourceFile(name, path, text, bool(self._sources), self._diagnostics)
        self._sources[name] = text
        self._first_names[identity] = name
        self._include_stack[identity] = split_statements(source)
        return source

    def _process_include(self, span: StatementSpan) -> None:
        target = _parse_include_target(span)
        if target is None:
            self._is_complete = False
            return
        name = _resolve_include_name(target, span.source, self._path)
        identity = self._identify_file(name)
        if identity in self._include_stack:
            chain = [self._first_names[file] for file in self._include_stack]
            cycle = " -> ".join([*chain[list(self._include_stack).index(identity) :], name])
            hint = "remove one of these includes; every file sees the names of all the others"
            span.report_diagnostic(target, "include-cycle", f"include cycle: {cycle}", hint)
        elif identity in self._first_names:
            self._sources.setdefault(name, "# Another path to a file that is already included.\n")
        else:
            path = str(Path(self._path).parent / name)
            try:
                self._open_source(identity, name, path, self._read_source(name))
            except OSError as error:
                self._is_complete = False
                hint = "the path starts from the directory of the file that includes it"
                hint = hint if isinstance(error, FileNotFoundError) else ""
                span.report_diagnostic(
                    target, _get_diagnostic_code(error), f"cannot read {path}: {error.strerror}", hint
                )


def _parse_include_target(span: StatementSpan) -> Token | None:
    tree: Node = parse_statement(span)
    if tree is None:
        return None
    target: Token = tree.children[0]
    if "\0" in target:
        span.report_diagnostic(
            target, "unreadable", "a path cannot hold the character U+0000", "retype the path"
        )
        return None
    return target


def _resolve_include_name(target: Token, including_file: SourceFile, main_path: str) -> str:
    """Returns the path of an included file relative to the main file's directory, as results cite it."""
    directory = posixpath.dirname(including_file.name) if including_file.is_included else ""
    name = posixpath.normpath(posixpath.join(directory, target[1:-1].replace("\\", "/")))
    return posixpath.join(".", name) if name == main_path and "/" in name else name


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns the content of the UTF-8 file at `path`.

    Raises:
        OSError: If the file is unreadable, larger than `MAX_BYTES`, binary or not UTF-8.
    """
    with Path(path).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise OSError(errno.EFBIG, _SIZE_LIMIT_MESSAGE, path)
    if binary_format := identify_binary_format(content):
        raise OSError(errno.EILSEQ, f"this is {binary_format}, not a text file", path)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OSError(errno.EILSEQ, f"line {line} is not UTF-8 text; save the file as UTF-8", path) from None


def _get_diagnostic_code(error: OSError) -> str:
    return "limit" if error.errno == errno.EFBIG else "unreadable"
