"""Downloads, from the real hub and from a local one, each in a process with an empty cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import hybrid
from hybrid.perception.encoders.backbone import Backbone, BackboneSpec

HUGE_TIMEOUTS = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
CONFIG = {
    "architecture": "resnet18",
    "pretrained_cfg": {"input_size": [3, 224, 224], "mean": [0] * 3, "std": [1] * 3, "classifier": "fc"},
}


class HubHandler(BaseHTTPRequestHandler):
    """Serves one repository, whose weights file holds the hash of its commit."""

    def do_HEAD(self):
        self.server.user_agents.append(self.headers["User-Agent"])
        *_, revision, name = self.path.split("/")
        commit = self.server.main_commit if revision == "main" else revision
        self.body = (json.dumps(CONFIG) if name == "config.json" else commit).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.body)))
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


@pytest.fixture
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.main_commit, server.user_agents = OLD_COMMIT, []
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_python(code, cache_directory, environment):
    command = [sys.executable, "-c", f"from hybrid.perception.encoders.weights import BackboneSpec\n{code}"]
    environment = os.environ | {"HF_HUB_CACHE": str(cache_directory), "HF_TOKEN": ""} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_classify_works_from_empty_caches_with_huge_timeouts(run_cli_process, example_directory, tmp_path):
    caches = {name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE", "HYBRID_CACHE")}
    result = run_cli_process(
        "classify",
        example_directory / "cat.jpg",
        "--format",
        "jsonl",
        env=os.environ | caches | HUGE_TIMEOUTS,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["answer"] == "cat"


def test_timeouts_and_telemetry_are_set_when_the_client_was_imported_first(local_hub, tmp_path):
    code = "from huggingface_hub import constants; print(BackboneSpec.from_name('local/model').architecture)"
    environment = local_hub.environment | HUGE_TIMEOUTS | {"HF_HUB_DISABLE_TELEMETRY": ""}
    assert run_python(code, tmp_path, environment) == "resnet18"
    assert len(local_hub.user_agents) >= 4
    assert not any("torch/" in user_agent for user_agent in local_hub.user_agents)


def test_weights_come_from_the_stored_revision_after_the_branch_moves(local_hub, tmp_path):
    code = "import dataclasses; print(dataclasses.asdict(BackboneSpec.from_name('local/model')))"
    stored_spec = run_python(code, tmp_path / "first", local_hub.environment)
    local_hub.main_commit = NEW_COMMIT
    code = f"print(BackboneSpec(**{stored_spec}).locate_weights().read_text())"
    assert run_python(code, tmp_path / "second", local_hub.environment) == OLD_COMMIT


def test_identity_is_stable_and_ignores_revision():
    spec = BackboneSpec.from_name()
    assert spec.revision == "aa096f03029c7f0ec052013f64c819b34f8ad790"
    assert Backbone(spec).identity == Backbone(replace(spec, revision=None)).identity == "1d08e1ea5fa2921e"
    assert Backbone(spec, device="cpu").identity == "0db5691fb6ebb879"


def test_changed_graph_builder_invalidates_cached_graph(example_directory, tmp_path):
    # This run fills the graph cache.
    [result] = Backbone(BackboneSpec.from_name()).extract_features([example_directory / "cat.jpg"])
    assert result.error is None
    package = shutil.copytree(Path(hybrid.__file__).parent, tmp_path / "hybrid")
    with (package / "perception" / "encoders" / "convnext.py").open("a") as builder:
        builder.write("\ndef build_graph(*arguments): raise SystemExit('the changed builder ran')\n")
    code = (
        "from hybrid.perception.encoders.backbone import *; "
        "Backbone(BackboneSpec.from_name()).compute_feature_map(np.eye(8))"
    )
    command = [sys.executable, "-c", f"import numpy as np; {code}"]
    assert (
        "the changed builder ran"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    )
