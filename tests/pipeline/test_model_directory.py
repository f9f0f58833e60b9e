"""Saving a model over foreign files, with injected I/O errors, and concurrently."""

import errno
import hashlib
import itertools
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import hybrid
from hybrid.io import directory_transaction
from hybrid.language.loading import parse_sources
from hybrid.pipeline.model_directory import read_model_files, write_model_files

FILE_OPERATIONS = ("mkdir", "rename", "replace", "fsync", "unlink", "rmdir")


def save_version(directory, version):
    """Saves a model in which every file holds `version`."""
    sources = {
        "main.rules": f'include "part.rules"\ntrait main_{version}\n',
        "part.rules": f"trait part_{version}\n",
    }
    tensor_files = dict.fromkeys(["heads.safetensors", "trust.safetensors"], version.encode())
    rules = parse_sources(sources)
    write_model_files(directory, {"format": 1, "version": version}, tensor_files, rules, version)


def load_version(directory):
    """The version of the model, which all of its files must share."""
    files = read_model_files(directory, max_format=1)
    version = files.index["version"]
    assert set(files.tensor_files.values()) == {version.encode()}
    assert not files.rules_edited
    return version


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def intercept_file_operations(callback):
    """Calls `callback` before each file operation, apart from those of `callback` itself."""
    callback_lock = threading.Lock()

    def run_operation(operation, *arguments, **options):
        if not callback_lock.locked():
            with callback_lock:
                callback()
        return operation(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in FILE_OPERATIONS:
            patch.setattr(os, name, partial(run_operation, getattr(os, name)))
        yield


def collect_crash_states(directory, version, output_directory):
    """Copies of `directory` before each file operation of a save: what a kill at that point leaves."""
    states = []

    def copy_state():
        if directory.exists():
            states.append(shutil.copytree(directory, output_directory / str(len(states))))

    with intercept_file_operations(copy_state):
        save_version(directory, version)
    return states


@pytest.fixture
def model_directory(tmp_path):
    save_version(tmp_path / "model", "old")
    (tmp_path / "model" / "rules" / "notes.txt").write_text("mine")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "index",
    [
        '{"format": "layers-model"}',
        '{"format": 1}',
        '{"format": 1, "rules": [], "checksum": ""}',
        "[1]",
        "",
        "\xff",
    ],
)
def test_foreign_index_is_rejected_without_changes(tmp_path, index):
    (tmp_path / "model.json").write_text(index, encoding="latin-1")
    (tmp_path / "README.md").write_text("mine")
    expected = read_tree(tmp_path)
    with pytest.raises(hybrid.HybridError, match="belongs to another program"):
        hybrid.load().save(tmp_path)
    with pytest.raises(hybrid.HybridError, match="belongs to another program"):
        hybrid.load(tmp_path)
    assert read_tree(tmp_path) == expected


def test_corrupt_model_can_be_replaced(model_directory):
    index = model_directory / "model.json"
    index.write_text(index.read_text().replace('"old"', '"edited"'))
    (model_directory / "heads.safetensors").unlink()
    save_version(model_directory, "new")
    assert load_version(model_directory) == "new"


@pytest.mark.parametrize(
    "output_name", ["file/model", "x" * 300, "dangling-link"], ids=["file", "long", "link"]
)
def test_unwritable_output_is_rejected_before_images_are_read(tmp_path, output_name):
    (tmp_path / "file").touch()
    (tmp_path / "dangling-link").symlink_to(tmp_path / "unmounted" / "disk")
    rules = hybrid.parse_rules("classes thing { cat, dog }")
    with pytest.raises(hybrid.HybridError, match="cannot write the model here"):
        hybrid.fit(rules, tmp_path / "absent", tmp_path / output_name)


def test_kill_at_any_operation_leaves_old_or_new_model(model_directory, tmp_path):
    states = collect_crash_states(model_directory, "new", tmp_path / "states")
    versions = [load_version(state) for state in states]
    assert [version for version, _ in itertools.groupby(versions)] == ["old", "new"]
    for state, version in zip(states, versions, strict=True):
        assert (state / "README.md").read_text() == version
        assert (state / "rules" / "notes.txt").read_text() == "mine"


def test_kill_during_first_save_does_not_block_next_save(tmp_path):
    states = collect_crash_states(tmp_path / "model", "old", tmp_path / "states")
    assert len(states) > 10
    for state in states:
        save_version(state, "new")
        assert load_version(state) == "new"
        assert {path.name for path in state.glob(".*")} <= {".hybrid-lock"}


def test_killed_process_leaves_loadable_model(tmp_path):
    model = hybrid.load()
    model.save(tmp_path)
    code = """
import os, sys, hybrid
model = hybrid.load(rules=hybrid.parse_rules("classes mammal { cat, dog, ... }", "mammals.rules"))
def replace_then_exit(source, target, replace=os.replace):
    replace(source, target)
    if os.fspath(target) == os.path.join(sys.argv[1], "heads.safetensors"):
        os._exit(9)
os.replace = replace_then_exit
model.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    assert "cat, dog, ..." in "".join(hybrid.load(tmp_path).rules.sources.values())
    rules_hash = hashlib.sha256((tmp_path / "rules" / "mammals.rules").read_bytes()).hexdigest()
    assert rules_hash in (tmp_path / "model.json").read_text(encoding="utf-8")


def test_rules_edited_after_a_kill_are_kept(model_directory, tmp_path):
    for state in collect_crash_states(model_directory, "new", tmp_path / "states"):
        (state / "rules" / "part.rules").write_text("trait edited\n")
        read_model_files(state, max_format=1)
        assert b"trait edited\n" in read_tree(state / "rules").values()


def test_rules_edited_after_they_were_read_are_not_overwritten(tmp_path):
    hybrid.load().save(tmp_path)
    model = hybrid.load(tmp_path)
    path = tmp_path / "rules" / "mammals.rules"
    with path.open("a") as file:
        file.write("prior badger 5\n")
    with pytest.raises(hybrid.HybridError, match="has been edited"):
        model.save(tmp_path)
    assert path.read_text(encoding="utf-8").endswith("prior badger 5\n")


def test_disk_full_at_any_operation_leaves_old_or_new_model(model_directory, tmp_path):
    def raise_disk_full(countdown):
        if next(countdown) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    operation_count = len(collect_crash_states(model_directory, "old", tmp_path / "states"))
    versions = set()
    for operation_index in range(operation_count):
        directory = shutil.copytree(model_directory, tmp_path / str(operation_index))
        with intercept_file_operations(partial(raise_disk_full, itertools.count(operation_index, -1))):
            try:
                save_version(directory, "new")
                expected = {"new"}
            except OSError, hybrid.HybridError:
                expected = {"old", "new"}
        versions.add(version := load_version(directory))
        assert version in expected
    assert versions == {"old", "new"}


def test_concurrent_writers_never_expose_mixed_model(model_directory):
    def save_repeatedly(version):
        for _ in range(10):
            save_version(model_directory, version)

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(save_repeatedly, version) for version in ("first", "second")]
        while not all(writer.done() for writer in writers):
            assert load_version(model_directory) in ("old", "first", "second")
        for writer in writers:
            writer.result()
    assert load_version(model_directory) in ("first", "second")


def test_read_overlapping_save_is_retried(model_directory, monkeypatch):
    read_bytes = Path.read_bytes

    def save_before_the_second_tensor_file(path):
        if path.name == "trust.safetensors":
            monkeypatch.undo()
            save_version(model_directory, "new")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", save_before_the_second_tensor_file)
    assert load_version(model_directory) == "new"


def test_recovery_without_write_access_names_the_remedy(model_directory, tmp_path, monkeypatch):
    def deny_access(*arguments):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    states = collect_crash_states(model_directory, "new", tmp_path / "states")
    state = next(state for state in states if (state / ".hybrid-committed").exists())
    monkeypatch.setattr(os, "replace", deny_access)
    monkeypatch.setattr(directory_transaction, "_RECOVERY_TIMEOUT_SECONDS", 0)
    with pytest.raises(hybrid.HybridError, match="with write access"):
        load_version(state)


def test_directories_are_not_created_owner_only(tmp_path, monkeypatch):
    """On Windows, mode 0o700 sets an owner-only ACL that files inherit and keep when they are moved."""
    model, modes, mkdir = hybrid.load(), set(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: modes.add(mode) or mkdir(path, mode))
    model.save(tmp_path / "model")
    assert modes == {0o777}
