"""Runs the code in README.md and in every page under docs/, and checks their links and the names they cite.

The blocks of a page run in order, in a directory that holds the inputs from `input_directory`.

| language | what the test does |
|---|---|
| `python` | Runs it, as a doctest if it has prompts. The blocks of a page share their globals. |
| `rules` | Appends it to the file that its first comment names. With `# from`, it must quote that file. |
| `sh`, `bat` | Runs each line, which must exit with 0. So does an indented block that starts with `hybrid`. |
| `console` | Runs each `$` line; `cat` writes the file. Each other line must occur in the output, in order. |
| `text`, `mermaid`, `math` | Nothing. |

In expected output, `…` matches any text. A command that cannot run here is listed in `SKIPPED_COMMANDS`.
"""

import ast
import doctest
import inspect
import json
import pkgutil
import re
import shlex
import shutil
import tomllib
from annotationlib import Format
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from waitress.server import BaseWSGIServer

import hybrid
from benchmarks.synthetic_video import MovingObject, make_background, render_frames, save_frames, save_video
from hybrid.cli import main
from hybrid.language.identifiers import RESERVED_WORDS

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
LINKED_PAGES = [*PAGES, "CHANGELOG.md", "models/README.md", "examples/photos/CREDITS.md"]

SKIPPED_COMMANDS = {
    "python3.14 -m venv .venv && ": "installs the package",
    "py -3.14 -m venv .venv && ": "installs the package, on Windows",
    'pip install ".[ray]"': "installs an extra",
    "hybrid classify card/ --ray auto ": "needs a running cluster; see tests/batch/test_ray_executor.py",
    "hybrid fit rules/mammals.rules ../shared/data/": "needs the data sets, and replaces the bundled model",
}
"""The reason for each command prefix that is not run."""

REGION_PARAMETERS = "regions, fixed_camera, detections, min_confidence"


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(read_page(page))


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def get_code_blocks(page):
    """Returns (language, text) for each block. An indented block is a command or a formula."""
    return [
        (token.info if token.type == "fence" else "sh" if is_command else "text", token.content)
        for token in parse_page(page)
        if token.type in ("fence", "code_block")
        for is_command in [token.content.startswith("hybrid ")]
    ]


def get_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def get_code_spans(page):
    return [token.content for token in get_inline_tokens(page) if token.type == "code_inline"]


def get_anchors(page):
    """Returns the anchors that GitHub gives to the headings of `page`."""
    tokens = parse_page(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def split_commands(language, text):
    """Returns (command, expected output) for each command of a block."""
    text = re.sub(r"\\\n\s*", "", text)
    if language == "console":
        assert text.startswith("$ "), text
        return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
    return [(line, "") for line in text.splitlines()] if language in ("sh", "bat") else []


def assert_output_contains(expected, output):
    output_lines = (" ".join(line.split()) for line in output.splitlines())
    for line in expected.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
        assert any(re.search(pattern, actual) for actual in output_lines), f"{line}\n\n{output}"


def run_command(command, expected, run_cli):
    if command.startswith(tuple(SKIPPED_COMMANDS)):
        return
    program, *arguments = shlex.split(command, comments=True)
    if program == "cat":
        Path(*arguments).write_text(expected, encoding="utf-8")
        return
    assert program == "hybrid", f"cannot run `{command}`: add it to SKIPPED_COMMANDS"
    result = run_cli(*arguments)
    expected_status = 2 if "hint:" in expected else 1 if "failed" in expected else 0
    assert result.exit_code == expected_status, f"{command}\n\n{result.output}"
    assert_output_contains(expected, result.output)


def run_rules_block(text):
    header, *lines = text.splitlines()
    assert re.fullmatch(r"# (from |more of )?\S+\.rules", header), f"no file name in {header!r}"
    path = Path(header.split()[-1])
    if header.startswith("# from "):
        file_lines = {" ".join(line.split("#")[0].split()) for line in path.read_text("utf-8").splitlines()}
        assert set(lines) <= file_lines
    else:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)


def run_python_block(text, namespace, page):
    if text.startswith(">>>"):
        test = doctest.DocTestParser().get_doctest(text, namespace, page, page, 0)
        assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
        namespace.update(test.globs)
    else:
        exec(compile(text, page, "exec"), namespace)


def run_page(page, run_cli):
    namespace = {"__name__": "__main__"}
    for language, text in get_code_blocks(page):
        match language:
            case "python":
                run_python_block(text, namespace, page)
            case "rules":
                run_rules_block(text)
            case "console" | "sh" | "bat":
                for command, expected in split_commands(language, text):
                    run_command(command, expected, run_cli)
            case _:
                assert language in ("text", "mermaid", "math"), f"unknown block language {language!r}"


def save_crops(image_path, directory, indices):
    """Saves one distinct crop of the image for each index."""
    directory.mkdir(parents=True, exist_ok=True)
    with Image.open(image_path) as image:
        for index in indices:
            left, top = index % 3 * image.width // 10, index // 3 * image.height // 10
            crop = image.crop((left, top, left + image.width * 3 // 4, top + image.height * 3 // 4))
            crop.reduce(2).save(directory / f"{image_path.stem}{index}.jpg")


def save_detections(image_directory, path):
    """Saves a file in MegaDetector's format, with one box for each image below `image_directory`."""
    detection = {"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.8, 0.8]}
    names = sorted(image.relative_to(image_directory).as_posix() for image in image_directory.rglob("*.jpg"))
    images = [{"file": name, "detections": [detection]} for name in names]
    path.write_text(json.dumps({"images": images, "detection_categories": {"1": "animal"}}), encoding="utf-8")


def save_trail_camera_frames(directory, example_directory):
    """Saves two days of frames, each with two of a bobcat, two of a vehicle and two empty, and labels.csv."""
    visits = [
        MovingObject(example_directory / "cat.jpg", range(2)),
        MovingObject(example_directory / "rocket.jpg", range(2, 4)),
    ]
    rows = ["file,label,date"]
    for day in 1, 2:
        frames = render_frames(make_background((320, 180), day), 6, visits, seed=day)
        save_frames(frames, directory / f"day{day}")
        for index in range(6):
            label = ("bobcat", "vehicle", "empty")[index // 2]
            rows.append(f"day{day}/frame{index}.jpg,{label},2026-05-0{day}")
    (directory / "labels.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, example_directory):
    """The files that the pages use without creating them."""
    directory = tmp_path_factory.mktemp("inputs")
    cat_path = example_directory / "cat.jpg"
    shutil.copytree(ROOT / "rules", directory / "rules")
    for name in "examples/photos", "card", "trips/serengeti":
        shutil.copytree(example_directory, directory / name, ignore=shutil.ignore_patterns("*.md"))
    (directory / "trips/alps/zoo").mkdir(parents=True)
    shutil.copy(cat_path, directory / "trips/alps/zoo/IMG_0042.JPG")

    for label in "cat", "coffee":
        for name, indices in ("photos", range(4)), ("labelled", range(4)), ("later_photos", [4]):
            save_crops(example_directory / f"{label}.jpg", directory / name / label, indices)
    save_crops(example_directory / "rocket.jpg", directory / "other_things", [0])
    (directory / "first.rules").write_text("classes thing { cat, coffee, ... }\n", encoding="utf-8")
    (directory / "results-corrections.csv").write_text("file,label\ncard/cat.jpg,cat\n", encoding="utf-8")

    save_detections(directory / "card", directory / "megadetector.json")

    save_trail_camera_frames(directory, example_directory)
    visit = MovingObject(cat_path, range(10, 30), (0.45, 0.55, 0.4), (0.6, 0.55, 0.4))
    save_video(render_frames(make_background((320, 180)), 40, [visit]), directory / "field.mp4")
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page)])
def test_code_blocks_run_and_print_the_output_shown(page, input_directory, run_cli, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # `review` loads its results and binds its port, then returns instead of serving until Ctrl+C.
    monkeypatch.setattr(BaseWSGIServer, "run", lambda server: None)
    monkeypatch.setattr("webbrowser.open", lambda address: None)
    run_page(page, run_cli)


@pytest.mark.parametrize("prefix", SKIPPED_COMMANDS)
def test_skipped_command_is_in_a_page_and_its_options_exist(prefix):
    commands = [
        command
        for page in PAGES
        for block in get_code_blocks(page)
        for command, _ in split_commands(*block)
        if command.startswith(prefix)
    ]
    assert commands
    for command in commands:
        if command.startswith("hybrid "):
            _, name, *arguments = shlex.split(command)
            subcommand = main.get_command(click.Context(main), name)
            subcommand.make_parser(click.Context(subcommand)).parse_args(arguments)


@pytest.mark.parametrize("page", LINKED_PAGES)
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for token in get_inline_tokens(page):
        link = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if link.scheme:
            continue
        target = ((ROOT / page).parent / unquote(link.path)).resolve() if link.path else ROOT / page
        if not target.exists() or (link.fragment and unquote(link.fragment) not in get_anchors(target)):
            broken_links.append(link.geturl())
    assert not broken_links


def test_readme_links_to_every_page():
    links = {token.attrs.get("href") for token in get_inline_tokens("README.md")}
    assert set(PAGES) - links == {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_cited_source_paths_exist(page):
    paths = [span for span in get_code_spans(page) if re.fullmatch(r"(hybrid|tests|examples)/[\w/.]*", span)]
    modules = re.findall(r"python -m (benchmarks\.\w+)", read_page(page))
    paths += [f"{module.replace('.', '/')}.py" for module in modules]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_cited_dotted_names_exist(page):
    """In architecture.md, a dotted name starts below the `hybrid` package."""
    for span in get_code_spans(page):
        if match := re.match(r"hybrid(\.\w+)+", span):
            pkgutil.resolve_name(match[0])
        elif page == "docs/architecture.md" and re.fullmatch(r"\w+(\.\w+)+(?<!\.py)(?<!\.toml)", span):
            pkgutil.resolve_name(f"hybrid.{span}")


@pytest.mark.parametrize("page", ["docs/api.md", "docs/architecture.md", "docs/glossary.md"])
def test_cited_identifiers_occur_in_the_source(page):
    identifiers = set()
    for path in (ROOT / "hybrid").rglob("*.py"):
        identifiers.update(path.relative_to(ROOT).with_suffix("").parts)
        identifiers.update(re.findall(r"\w+", path.read_text("utf-8")))
    assert {span for span in get_code_spans(page) if span.isidentifier()} - identifiers == set()


def test_api_page_lists_every_export_with_its_parameters_and_defaults():
    spans = [span for span in get_code_spans("docs/api.md") if span.startswith("hybrid.")]
    assert {f"hybrid.{name}" for name in hybrid.__all__} <= {span.partition("(")[0] for span in spans}
    for path, _, parameters in (span.removesuffix(")").partition("(") for span in spans if "(" in span):
        signature = inspect.signature(pkgutil.resolve_name(path), annotation_format=Format.STRING)
        parameters = parameters.replace("**region_options", REGION_PARAMETERS)
        for name, default in re.findall(r"(\w+)(?:=([^,]+))?", parameters):
            assert name in signature.parameters, f"{path} has no parameter {name}"
            if default not in ("", "…"):
                assert signature.parameters[name].default == ast.literal_eval(default), (path, name)


def test_layer_table_matches_the_import_contract():
    [contract] = tomllib.loads(read_page("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    section = read_page("docs/architecture.md").partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)]
    assert [["__main__"], *rows] == [layer.split(" | ") for layer in contract["layers"]]


def test_tutorial_proof_fails_without_its_guard():
    blocks = [text for _, text in get_code_blocks("docs/tutorial.md")]
    source = "".join(text for text in blocks if re.match(r"# (more of )?hoofbeats.rules", text))
    report = hybrid.verify(hybrid.parse_rules(re.sub("guard .*", "", source)))
    assert [check.name for check in report.checks if check.status == "failed"] == ["never_called_a_cat"]


def test_soft_rule_table_matches_inference():
    row_pattern = r"^\| (?:none|`(.*)`(, twice)?) \| ([\d.]+)% \| ([\d.]+)% \|$"
    rows = re.findall(row_pattern, read_page("docs/language.md"), re.MULTILINE)
    assert len(rows) == 5
    for rule, twice, *percentages in rows:
        lines = f"rule {rule}\n" * (bool(rule) + bool(twice))
        rules = hybrid.parse_rules(f"classes a {{ zebra, horse }}\ntrait stripes\n{lines}")
        for name, percentage in zip(("zebra", "horse"), percentages, strict=True):
            probability = hybrid.reason(rules, {name: True}).p["stripes"]
            assert 100 * probability == pytest.approx(float(percentage), abs=0.05)


def test_reserved_word_list_matches_the_parser():
    [row] = re.findall(r"^\| Reserved .*", read_page("docs/language.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) == RESERVED_WORDS
