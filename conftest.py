"""Command-line options of the test suite. They are here so that they also apply to the doctests."""

import os
from tempfile import TemporaryDirectory

import pytest

SKIP_REASONS_ALLOWED_IN_CI = ("needs a GPU",)


def pytest_addoption(parser):
    parser.addoption(
        "--keep-caches",
        action="store_true",
        help="use the environment's HF_HOME and HYBRID_CACHE instead of empty directories",
    )
    parser.addoption(
        "--ci", action="store_true", help="also run the tests marked `ray`, and fail tests that would skip"
    )


def pytest_configure(config):
    """Sets the cache variables before collection, since huggingface_hub reads them on import."""
    if config.getoption("--keep-caches"):
        return
    cache_directory = TemporaryDirectory(prefix="hybrid-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(cache_directory.cleanup)
    for variable, name in ("HF_HOME", "huggingface"), ("HYBRID_CACHE", "hybrid"):
        os.environ[variable] = f"{cache_directory.name}{os.sep}{name}"
    for variable in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE":  # these take precedence over HF_HOME
        os.environ.pop(variable, None)


def pytest_collection_modifyitems(config, items):
    """Deselects the tests marked `ray`, unless `--ci` or a marker expression is given."""
    if not (config.getoption("--ci") or config.getoption("-m")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("ray")])
        items[:] = [item for item in items if not item.get_closest_marker("ray")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_skipped_report((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_skipped_report((yield), collector.config)


def fail_skipped_report(report, config):
    if config.getoption("--ci") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in SKIP_REASONS_ALLOWED_IN_CI:
            report.outcome, report.longrepr = "failed", f"--ci does not allow this skip: {reason}"
    return report
