import os

import pytest
from matplotlib.figure import Figure

from hybrid.errors import UsageError
from hybrid.evaluation import plots
from hybrid.io.overwrite import can_overwrite, check_overwrite


def has_marker(file):
    return file.read(6) == b"hybrid"


@pytest.mark.parametrize(("content", "expected"), [(b"", True), (b"hybrid 1", True), (b"notes", False)])
def test_only_empty_or_recognised_file_can_be_overwritten(tmp_path, content, expected):
    path, link = tmp_path / "output", tmp_path / "link"
    assert can_overwrite(path, has_marker)
    path.write_bytes(content)
    link.symlink_to(path)
    assert can_overwrite(path, has_marker) is can_overwrite(link, has_marker) is expected


def test_error_names_path_reason_and_option(tmp_path):
    (path := tmp_path / "output").write_text("notes")
    with pytest.raises(UsageError, match=r"output has no marker, .* another --output"):
        check_overwrite(path, has_marker, "has no marker", "--output")


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_directory_and_pipe_are_rejected_without_being_opened(tmp_path, create):
    create(path := tmp_path / "output")
    with pytest.raises(UsageError, match="is not a regular file"):
        check_overwrite(path, has_marker, "has no marker")


@pytest.mark.parametrize("suffix", plots.FORMATS)
def test_plot_replaces_earlier_plot_but_no_other_file(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(plots, "draw_figure", lambda evaluation: Figure((1, 1)))
    plots.save_plots(None, path := tmp_path / f"plot.{suffix}")
    plots.save_plots(None, path)
    Figure((1, 1)).savefig(path)
    expected = path.read_bytes()
    with pytest.raises(UsageError, match="was not written by hybrid evaluate"):
        plots.save_plots(None, path)
    assert path.read_bytes() == expected
