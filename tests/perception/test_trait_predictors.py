import numpy as np
import pytest
from PIL import Image

import hybrid
from hybrid.errors import UsageError


@pytest.fixture(scope="module")
def model():
    return hybrid.load()


@pytest.fixture(scope="module")
def cat(model, example_directory):
    return next(model.extract_features(example_directory / "cat.jpg"))


@pytest.mark.parametrize(
    ("trait", "result", "facts"),
    [
        ("Stripes", 0.9, {"stripes": 0.9}),
        ("antlers", 0.2, {"antlers": 0.2}),
        ("size", {"small": 0.7, "medium": 0.2, "large": 0.1}, {"size.small": 0.7, "size.medium": 0.2}),
    ],
    ids=["replaced head", "no head", "several values"],
)
def test_function_output_equals_the_same_soft_evidence(model, cat, trait, result, facts):
    [actual] = model.with_trait_predictor(trait, lambda image: result).predict_from_features(
        [cat], None, True
    )
    [expected] = model.predict_from_features([cat], facts, True)
    assert actual.p == pytest.approx(expected.p, rel=1e-6)
    assert actual.p != model.predict_from_features([cat], None, True)[0].p


def test_function_receives_each_image_and_can_trigger_a_rejection(model, example_directory):
    hoofed = model.with_trait_predictor("hooves", lambda image: float(image.name.endswith("cat.jpg")))
    cat, coffee, _ = hoofed.classify(example_directory)
    assert (cat.traits["hooves"]["seen"], coffee.traits["hooves"]["seen"]) == (1, 0)
    assert cat.answer != "cat"


class HalvesProposer(hybrid.RegionProposer):
    name = "halves"

    def propose_boxes(self, image):
        return [(0, 0, 0.5, 1), (0.5, 0, 0.5, 1)]


def test_function_reads_the_pixels_of_its_own_box_from_files_and_arrays(model, tmp_path):
    pixels = np.tile(np.repeat(np.uint8([51, 204]), 100), (100, 1))
    Image.fromarray(pixels).save(tmp_path / "halves.png")
    bright = model.with_trait_predictor("white_coat", lambda image: np.median(image.read_image()) / 255)
    verdicts = bright.classify([tmp_path / "halves.png", pixels], regions=HalvesProposer())
    assert [verdict.traits["white_coat"]["seen"] for verdict in verdicts] == pytest.approx([0.2, 0.8] * 2)


def test_replaced_trait_has_no_activation_map(model, example_directory):
    replaced = model.with_trait_predictor("stripes", lambda image: 0.5)
    before, after = (hybrid.explain(each, example_directory / "cat.jpg").heat for each in (model, replaced))
    assert before.keys() - after.keys() == {"stripes"}


def test_predictor_withdraws_the_certificate_and_is_never_dropped_silently(model, tmp_path):
    replaced = model.with_trait_predictor("stripes", lambda image: 0.5)
    assert (model.assurance.certified, replaced.assurance.certified) == (True, False)
    with pytest.raises(UsageError, match="save would drop the predictor of stripes"):
        replaced.save(tmp_path)
    with pytest.raises(UsageError, match="with_rules would drop"):
        replaced.with_rules(model.rules)


@pytest.mark.parametrize(
    ("trait", "result"), [("stripes", 1.5), ("stripes", None), ("size", 0.5), ("size", {"small": 1})]
)
def test_invalid_output_names_the_trait_and_the_image(model, cat, trait, result):
    with pytest.raises(UsageError, match=rf"cat\.jpg: the predictor of {trait} returned"):
        model.with_trait_predictor(trait, lambda image: result).predict_from_features([cat])


def test_unknown_trait_gets_a_suggestion(model):
    with pytest.raises(UsageError, match="did you mean hooves"):
        model.with_trait_predictor("hoofs", lambda image: 0.5)
