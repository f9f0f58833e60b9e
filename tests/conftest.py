import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

import hybrid
from benchmarks.synthetic_video import make_background

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def reset_pyro_state():
    if pyro := sys.modules.get("pyro"):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)


@pytest.fixture(scope="session")
def data_directory():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def example_directory():
    return ROOT / "examples" / "photos"


@pytest.fixture(scope="session")
def run_cli():
    """Runs a command in this process: `run_cli("verify", path)` has `.exit_code`, `.stdout` and `.stderr`."""
    from click.testing import CliRunner

    from hybrid.cli import main

    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def run_cli_process():
    """Runs a command in a subprocess."""

    def run_process(*arguments, **options):
        command = [sys.executable, "-m", "hybrid", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run_process


@pytest.fixture(scope="session")
def model():
    return hybrid.load()


@pytest.fixture(scope="session")
def write_test_images(example_directory):
    """Writes `count` distinct small images into `directory`."""
    originals = [Image.open(path).reduce(2) for path in sorted(example_directory.glob("*.jpg"))]

    def write_images(directory, count):
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            originals[index % 3].rotate(index / 10).save(directory / f"{index:04}.jpg")
        return directory

    return write_images


@pytest.fixture
def image_directory(write_test_images, tmp_path):
    """A cat, a cup of coffee and a rocket."""
    return write_test_images(tmp_path / "card", 3)


@pytest.fixture(scope="session")
def background_image():
    return make_background((320, 180))


@pytest.fixture(scope="session")
def cat_path(example_directory):
    return example_directory / "cat.jpg"
