import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict, replace
from itertools import count, islice

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageDraw

from hybrid.errors import HybridError, UsageError
from hybrid.perception.encoders import convnext, registry
from hybrid.perception.encoders.backbone import Backbone, BackboneSpec
from hybrid.perception.encoders.backends import EncoderConfig

CAT_INDICES, ESPRESSO_INDEX = range(281, 286), 967  # ImageNet class indices


@pytest.fixture(scope="module")
def spec():
    return BackboneSpec.from_name()


@pytest.fixture(scope="module")
def backbone(spec):
    return Backbone(spec)


@pytest.fixture(scope="module")
def files(example_directory):
    return sorted(example_directory.glob("*.jpg"))


def extract_matrix(backbone, inputs, **options):
    return np.array([result.features for result in backbone.extract_features(inputs, **options)])


def compute_cosine(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def run_python(code, **environment):
    code = f"from hybrid.perception.encoders.backbone import *\n{code}"
    environment = {name: value for name, value in (os.environ | environment).items() if value}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_onnx_features_match_timm(spec, backbone, files):
    assert (
        compute_cosine(
            extract_matrix(backbone, files), extract_matrix(Backbone(spec, device="cpu"), files)
        ).min()
        > 0.995
    )


def test_quantized_weight_pairs_cannot_saturate_int16():
    weight = np.random.default_rng(0).uniform(-0.2, 1, (64, 96)).astype(np.float32)
    rounded, scale = convnext.quantize_weight(weight)
    pairs = rounded.astype(int).reshape(-1, 2, 64)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    assert (np.abs(rounded * scale - weight.T) <= 0.501 * scale).all()


def test_pretrained_head_classifies_extracted_features(backbone, example_directory):
    weight, bias = backbone.load_pretrained_head()
    cat, coffee = (
        extract_matrix(backbone, [example_directory / "cat.jpg", example_directory / "coffee.jpg"]) @ weight.T
        + bias
    ).argmax(1)
    assert cat in CAT_INDICES
    assert coffee == ESPRESSO_INDEX


def test_feature_map_localizes_object_at_edge_of_wide_frame(backbone, example_directory):
    frame = Image.new("RGB", (1280, 720), "grey")
    frame.paste(Image.open(example_directory / "cat.jpg").resize((280, 200)), (0, 260))
    weight, _ = backbone.load_pretrained_head()
    cells = backbone.compute_feature_map(frame)
    np.testing.assert_array_equal(cells.mean((0, 1)), extract_matrix(backbone, [frame])[0])
    row, column = np.unravel_index((cells @ weight[CAT_INDICES].sum(0)).argmax(), cells.shape[:2])
    assert row in (2, 3, 4)
    assert column in (0, 1)


def test_features_do_not_depend_on_other_inputs_or_input_type(backbone, files):
    image = Image.open(files[0])
    inputs = [files[1], files[0], "gone.jpg", image, np.asarray(image), np.full((4, 4), np.nan)]
    results = list(backbone.extract_features(inputs))
    assert [result.name for result in results[1:5]] == [str(files[0]), "gone.jpg", str(files[0]), "image 5"]
    assert [result.features is None for result in results] == [False, False, True, False, False, True]
    for index in 1, 3, 4:
        np.testing.assert_array_equal(results[index].features, extract_matrix(backbone, files[:1])[0])


def test_extraction_consumes_infinite_input_lazily(backbone):
    frames = (np.full((8, 8), number % 256, np.uint8) for number in count())
    assert [result.name for result in islice(backbone.extract_features(frames), 2)] == ["image 1", "image 2"]


def test_contrast_ignores_camera_banner(backbone, files):
    night = Image.new("RGB", (640, 480))
    ImageDraw.Draw(night).rectangle((0, 450, 640, 480), "white")
    black, cat = backbone.extract_features([night, files[0]])
    assert black.contrast == 0
    assert cat.contrast > 0.1


def test_corrupt_cache_entry_is_logged_and_rebuilt(spec, files, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    before = extract_matrix(Backbone(spec), files[:1], cache=True)
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(stored) == 2  # the graph and the features
    for path in stored:
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    np.testing.assert_array_equal(extract_matrix(Backbone(spec), files[:1], cache=True), before)
    assert all(f"{path}: this cache file is corrupt" in caplog.text for path in stored)

    monkeypatch.setattr(Backbone, "_get_encoder", None)
    np.testing.assert_array_equal(extract_matrix(Backbone(spec), files[:1], cache=True), before)


def test_warm_start_skips_heavy_imports(spec, backbone, files):
    extract_matrix(backbone, files[:1])
    process = run_python(
        f"import sys; [result] = Backbone({spec!r}).extract_features([{str(files[0])!r}])\n"
        "print(result.features.shape, {'torch', 'timm', 'onnx', 'huggingface_hub'} & set(sys.modules))"
    )
    assert process.stdout == "(768,) set()\n"


def test_unreachable_hub_gives_one_error_message(spec, files, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        calls = (
            f"list(Backbone({spec!r}).extract_features([{str(files[0])!r}] * 50))",
            "BackboneSpec.from_name()",
        )
        code = "\n".join(f"try: {call}\nexcept Exception as e: print(e)" for call in calls)
        proxies = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        process = run_python(
            code, HF_ENDPOINT=hub, HF_HUB_CACHE=str(tmp_path), HYBRID_CACHE=str(tmp_path), **proxies
        )
    [message, fit_message] = (process.stdout + process.stderr).splitlines()
    assert message.startswith(f"Cannot get {spec.name} from {hub}")
    assert "config.json and model.safetensors" in fit_message


def test_local_weights_are_verified_and_keep_identity(spec, backbone, files, tmp_path):
    with pytest.raises(HybridError, match=r"model\.safetensors: no such file"):
        Backbone(spec, tmp_path)
    for name in "config.json", "model.safetensors":
        (tmp_path / name).symlink_to(spec.locate_weights().with_name(name))
    local = BackboneSpec(**json.loads(json.dumps(asdict(BackboneSpec.from_name(tmp_path)))))
    assert local == replace(spec, name=str(tmp_path.resolve()), revision=None)
    assert Backbone(local).identity == Backbone(spec, tmp_path).identity == backbone.identity

    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(HybridError, match="not the weights of timm/convnext"):
        Backbone(spec, tmp_path)


def test_other_numerics_version_is_rejected(spec):
    with pytest.raises(HybridError, match="Fit the model again"):
        Backbone(replace(spec, numerics="centre-crop"))


def test_invalid_device_is_named_in_error(spec, files):
    with pytest.raises(UsageError, match="cannot use the device 'abacus'"):
        extract_matrix(Backbone(spec, device="abacus"), files)


def test_torch_backend_runs_other_timm_model(example_directory):
    resnet = Backbone(BackboneSpec.from_name("resnet18.a1_in1k"))
    [cat] = extract_matrix(resnet, [example_directory / "cat.jpg"])
    weight, bias = resnet.load_pretrained_head()
    assert (weight @ cat + bias).argmax() in CAT_INDICES
    np.testing.assert_allclose(
        resnet.compute_feature_map(example_directory / "cat.jpg").mean((0, 1)), cat, atol=1e-5
    )


@pytest.mark.parametrize("encoder_type", registry.ENCODER_TYPES)
def test_encoder_result_does_not_depend_on_batch(spec, encoder_type, tmp_path):
    encoder = encoder_type(EncoderConfig(spec, None, None, tmp_path))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    pixels[1] //= 8
    features = encoder.compute_features(pixels)
    assert features.shape == (2, 768)
    np.testing.assert_allclose(features[1], encoder.compute_features(pixels[1:])[0], atol=1e-4)
    np.testing.assert_allclose(encoder.compute_feature_maps(pixels).mean((1, 2)), features, atol=1e-4)


def test_registered_encoder_is_selected_and_has_own_identity(spec, backbone, monkeypatch):
    class MeanColourEncoder:
        identity_tag, thread_count = "mean-colour", 1

        def __init__(self, config):
            pass

        @staticmethod
        def is_applicable(spec, device):
            return device == "mean-colour"

        def compute_features(self, pixels):
            return pixels.mean((1, 2), dtype=np.float32)

        def compute_feature_maps(self, pixels):
            return None

    monkeypatch.setattr(registry, "ENCODER_TYPES", (MeanColourEncoder, *registry.ENCODER_TYPES))
    custom, image = Backbone(spec, device="mean-colour"), Image.new("RGB", (8, 8), (1, 2, 3))
    assert extract_matrix(custom, [image]).tolist() == [[1, 2, 3]]
    assert custom.identity not in (backbone.identity, Backbone(spec, device="cpu").identity)
    assert Backbone(spec).identity == backbone.identity
    with pytest.raises(HybridError, match="has no feature map"):
        custom.compute_feature_map(image)


def test_backbone_without_classifier_has_empty_head_and_same_features(files, tmp_path, monkeypatch):
    published = Backbone(BackboneSpec.from_name("resnet18.a1_in1k"))
    weights_path = published.spec.locate_weights()
    weights = safetensors.numpy.load_file(weights_path)
    del weights["fc.weight"], weights["fc.bias"]
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = json.loads(weights_path.with_name("config.json").read_bytes())
    del config["pretrained_cfg"]["classifier"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))

    headless = Backbone(BackboneSpec.from_name(tmp_path))
    assert [array.shape for array in headless.load_pretrained_head()] == [(0, 512), (0,)]
    assert headless.load_pretrained_labels() == []
    np.testing.assert_array_equal(extract_matrix(headless, files[:1]), extract_matrix(published, files[:1]))
