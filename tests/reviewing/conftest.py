from random import Random

import pytest
from PIL import Image

import hybrid
from benchmarks import browser_support

RULES = """\
classes thing {
  animal { cat, ... }
  coffee, ...
}
trait whiskers
rule whiskered: cat -> whiskers
rule coffee -> not whiskers
"""


@pytest.fixture(scope="session")
def write_image_variants(example_directory):
    """Returns a function that writes `count` rotated and cropped variants of an example image."""

    def write_variants(name, directory, count, seed=0):
        directory.mkdir(parents=True, exist_ok=True)
        random, image = Random(seed), Image.open(example_directory / f"{name}.jpg")
        for index in range(count):
            left, top, right, bottom = (random.uniform(0, 0.3) * side for side in image.size * 2)
            variant = image.rotate(random.uniform(-25, 25)).crop(
                (left, top, image.width - right, image.height - bottom)
            )
            variant = variant.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else variant
            variant.save(directory / f"{name}{index:02}.jpg")
        return directory

    return write_variants


@pytest.fixture(scope="session")
def fitted_directory(write_image_variants, tmp_path_factory):
    """A directory with `things.rules`, `labels.csv` of cats and coffee, and a `model` fitted to them."""
    directory = tmp_path_factory.mktemp("fitted")
    (directory / "things.rules").write_text(RULES)
    for name in ("cat", "coffee"):
        write_image_variants(name, directory / "images" / name, 16)
    # Without explicit groups, the variants would form one sample group, which cannot be cross-validated.
    files = sorted(directory.glob("images/*/*"))
    rows = (f"{file.relative_to(directory).as_posix()},{file.parent.name},{file.stem}\n" for file in files)
    (directory / "labels.csv").write_text("file,label,group\n" + "".join(rows))
    hybrid.fit(directory / "things.rules", directory / "labels.csv", directory / "model")
    return directory


@pytest.fixture(scope="session")
def model(fitted_directory):
    return hybrid.load(fitted_directory / "model")


@pytest.fixture(scope="session")
def shared_results_path(run_cli, fitted_directory, write_image_variants, tmp_path_factory):
    """Results for 14 rockets (OOD samples), 3 cats and a corrupt file."""
    directory = tmp_path_factory.mktemp("run")
    write_image_variants("rocket", directory / "card", 14, seed=1)
    write_image_variants("cat", directory / "card", 3)
    (directory / "card" / "corrupt.jpg").write_text("not an image")
    run_cli(
        "classify",
        directory / "card",
        "--model",
        fitted_directory / "model",
        "--output",
        directory / "results.jsonl",
    )
    return directory / "results.jsonl"


@pytest.fixture
def results_path(shared_results_path, tmp_path):
    """A copy of the results for one test, which isolates the files that are saved beside it."""
    (tmp_path / "results.jsonl").write_bytes(shared_results_path.read_bytes())
    return tmp_path / "results.jsonl"


@pytest.fixture(scope="package")
def browser():
    if not browser_support.CHROMIUM_PATH:
        pytest.skip("needs chromium on PATH")
    with browser_support.launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error or a request to another host."""
    errors = []
    with browser.new_context(viewport=browser_support.LAPTOP_VIEWPORT) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        allowed_prefixes = ("http://127.0.0.1:", "data:", "file:")
        page.on(
            "request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url)
        )
        yield page
    assert not errors
