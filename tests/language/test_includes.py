import pytest

from hybrid.language import RuleError, parse_sources, portable_sources, read_rules
from hybrid.language.limits import MAX_BYTES


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    return directory / next(iter(files))


def collect_diagnostics(path):
    with pytest.raises(RuleError) as exc_info:
        read_rules(path)
    return exc_info.value.problems


@pytest.fixture
def main_path(tmp_path):
    absolute = tmp_path / "c.txt"
    (tmp_path / "link.rules").symlink_to("main.rules")
    return write_files(
        tmp_path,
        {
            "project/main.rules": 'include "parts\\a.rules"\nrule a -> b\ninclude "../link.rules" # again\n',
            "project/parts/a.rules": f'trait a\nINCLUDE "../../main.rules"\ninclude "{absolute}"\nrule b',
            "main.rules": "trait b\n\nrule c",
            "c.txt": "trait c\nrule a",
        },
    )


def test_includes_are_inlined_once_and_named_relative_to_main_directory(main_path, tmp_path):
    rules = read_rules(main_path)
    assert list(rules.traits) == ["a", "b", "c"]
    names = ["../main.rules:3", f"{tmp_path}/c.txt:2", "parts/a.rules:4", "line 2"]
    assert [rule.name for rule in rules.rules] == names


def test_sources_parse_after_files_are_moved(main_path, tmp_path):
    rules = read_rules(main_path)
    tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-gone"))
    reparsed = parse_sources(rules.sources)
    assert reparsed == rules
    assert [rule.origin for rule in reparsed.rules] == [rule.origin for rule in rules.rules]


def test_portable_sources_use_flat_names_and_keep_line_numbers(main_path, tmp_path):
    rules = read_rules(main_path)
    sources = portable_sources(rules)
    assert list(sources) == ["main.rules", "a.rules", "main_2.rules", "c.rules", "link.rules"]
    for reparsed in (parse_sources(sources), read_rules(write_files(tmp_path / "model", sources))):
        assert reparsed == rules
        assert [rule.origin.line for rule in reparsed.rules] == [3, 2, 4, 2]
        assert portable_sources(reparsed) == sources


def test_parse_sources_does_not_read_file_system(tmp_path):
    disk_path = write_files(tmp_path, {"x.rules": "trait a"})
    with pytest.raises(RuleError, match="cannot read"):
        parse_sources({"main.rules": f'include "{disk_path}"'})


def test_include_with_main_file_path_stays_distinct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"a/x.rules": 'include "a/x.rules"\nrule t', "a/a/x.rules": "trait t"})
    rules = read_rules("a/x.rules")
    assert parse_sources(rules.sources) == parse_sources(portable_sources(rules)) == rules


def test_include_cycle_diagnostic_lists_the_cycle(tmp_path):
    files = {
        "a.rules": 'include "b.rules"',
        "b.rules": 'include "c.rules"',
        "c.rules": '\ninclude "./b.rules"',
    }
    [diagnostic] = collect_diagnostics(write_files(tmp_path, files))
    assert (diagnostic.code, diagnostic.file, diagnostic.line) == (
        "include-cycle",
        str(tmp_path / "c.rules"),
        2,
    )
    assert diagnostic.message == "include cycle: b.rules -> c.rules -> b.rules"


def test_missing_include_suppresses_unknown_name_diagnostics(tmp_path):
    [diagnostic] = collect_diagnostics(
        write_files(tmp_path, {"a.rules": 'include "gone.rules"\nrule x -> y @ 0.9'})
    )
    assert (diagnostic.code, diagnostic.offending_text) == ("unreadable", '"gone.rules"')


def test_long_include_chain_is_loaded():
    sources = {f"{index}.rules": f'include "{index + 1}.rules"' for index in range(2000)}
    assert list(parse_sources({**sources, "2000.rules": "trait a"}).traits) == ["a"]


def test_size_limit_counts_includes():
    half_limit_comment = "#" * (MAX_BYTES // 2)
    with pytest.raises(RuleError, match="10 MB"):
        parse_sources({"a.rules": f'include "b.rules" {half_limit_comment}', "b.rules": half_limit_comment})
