import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from hybrid.batch.run import Run

pytestmark = [pytest.mark.ray, pytest.mark.skipif(find_spec("ray") is None, reason="needs the extra `ray`")]


@pytest.fixture
def closed_port():
    """A port on loopback that refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def cluster(model, example_directory, closed_port, monkeypatch):
    """The address and head process of a real cluster that uses only the loopback interface."""
    # Fills the graph cache, which the workers share, so that they need no hub.
    model.backbone.compute_feature_map(example_directory / "cat.jpg")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with tempfile.TemporaryDirectory() as home:  # short, since Ray puts sockets below it
        # Without this file, the head queries cloud metadata services, even with statistics disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = os.environ | {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        # Disabling statistics does not prevent one final report either.
        environment["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{closed_port}/"
        environment["no_proxy"] = "127.0.0.1"
        port = find_free_port()
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2"]
        command += [f"--port={port}", "--node-ip-address=127.0.0.1", f"--temp-dir={home}"]
        command += ["--disable-usage-stats", "--include-dashboard=false", "--object-store-memory=100000000"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as head:
            try:
                while not Path(home, "ray_current_cluster").exists():
                    assert head.poll() is None
                    time.sleep(0.1)
                yield f"127.0.0.1:{port}", head
            finally:
                head.terminate()


def test_cluster_matches_local_records_after_worker_is_killed(model, write_test_images, tmp_path, cluster):
    import psutil

    address, head = cluster
    input_directory = write_test_images(tmp_path / "card", 48)
    (input_directory / "empty.jpg").touch()
    (input_directory / "text.jpg").write_text("not an image")
    killed = []

    def kill_busy_worker(completed_count, total):
        for child in () if killed else psutil.Process(head.pid).children(recursive=True):
            if child.name().startswith("ray::_extract"):
                child.send_signal(signal.SIGKILL)
                killed.append(child.pid)
                return
        time.sleep(0 if killed else 0.01)

    assert list(Run(model, input_directory, ray=address, progress=kill_busy_worker)) == list(
        Run(model, input_directory)
    )
    assert len(killed) == 1


def test_invalid_address_fails_immediately(run_cli, image_directory, closed_port):
    result = run_cli("classify", image_directory, "--ray", f"127.0.0.1:{closed_port}")
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Cannot join a Ray cluster at 127.0.0.1:{closed_port}")
    assert "HOST:PORT" in run_cli("classify", image_directory, "--ray", "local").stderr
