"""The options in the root conftest.py, applied to a small suite in a subprocess."""

import os
import shutil
import subprocess
import sys

import pytest

SUITE = """
import os, pathlib, pytest

def test_caches_are_empty():
    for variable in "HF_HOME", "HYBRID_CACHE", "HF_HUB_CACHE":
        assert not list(pathlib.Path(os.environ.get(variable, "absent")).glob("*"))

def test_shared_data():
    pytest.skip("needs the data sets in ../shared/data")

@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu(): ...

@pytest.mark.ray
def test_cluster(): ...
"""


@pytest.mark.parametrize(
    ("options", "expected_summary"),
    [
        ([], "1 passed, 2 skipped, 1 deselected"),
        (["--keep-caches"], "1 failed, 2 skipped, 1 deselected"),
        (["--ci"], "1 failed, 2 passed, 1 skipped"),
        (["-m", "ray"], "1 passed, 3 deselected"),
    ],
)
def test_options_select_caches_skips_and_ray_tests(pytestconfig, tmp_path, options, expected_summary):
    shutil.copy(pytestconfig.rootpath / "conftest.py", tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)
    environment = os.environ | dict.fromkeys(["HF_HOME", "HYBRID_CACHE", "HF_HUB_CACHE"], str(tmp_path))
    environment |= {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-o", "markers=ray", *options]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(f"{expected_summary} in ")
