import copy
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hybrid import RuleLayer, parse_rules
from hybrid.errors import UsageError
from hybrid.language.statements import BOOLEAN
from hybrid.reasoning.distribution import CompiledDistribution
from hybrid.reasoning.independent import IndependentTraitMarginals
from tests.reasoning.oracle import CONTEXT_STATES, RULE_FILE_STRATEGY, EnumerationOracle

HORSE_RULES = parse_rules("""
classes animal { horse, zebra, cat }
trait hooves, stripes
trait size in {small, large}
context region in {africa, europe}
rule hooves <-> horse or zebra
rule zebra -> stripes @ 0.9
rule region = europe -> not zebra
""")


def unpack_likelihoods(rules, names, probabilities):
    """Return class and trait value likelihoods from the layer's input columns."""
    column = dict(zip(names, probabilities.T, strict=True))
    class_likelihoods = [
        column.get(f"class.{leaf}", torch.ones(len(probabilities))) for leaf in rules.taxonomy.leaves
    ]
    value_likelihoods = [
        column[f"{t}.{v}"] if rules.traits[t] != BOOLEAN else column[t] if v else 1 - column[t]
        for t, v in rules.trait_values
    ]
    return torch.stack(class_likelihoods, 1).double(), torch.stack(value_likelihoods, 1)


def encode_worlds(oracle, names):
    """Return a (W, N) 0/1 encoding of each world."""

    def is_true(name, world):
        variable, _, value = name.partition(".")
        return world[variable] == (value or True)

    return torch.tensor([[is_true(name, world) for name in names] for world in oracle.worlds]).double()


def generate_probabilities(layer):
    """Return random inputs in which the fraction of exact 0s and 1s increases with the case index."""
    generator = torch.Generator().manual_seed(0)
    probabilities, draws = torch.rand(2, 8, len(layer.names), generator=generator, dtype=torch.float64)
    return probabilities.where(
        draws > torch.linspace(0, 0.6, 8)[:, None], probabilities.round()
    ).requires_grad_()


@st.composite
def draw_attribute_table(draw):
    """Draw hard and soft rules that each link one trait to classes; a class may become impossible."""
    premises, weights = st.sampled_from(["a", "b", "a or c", "not b"]), ["", " @ 0.9", " @ 0.999999999"]
    rules = st.tuples(premises, st.sampled_from(["x", "not x", "y", "not y"]), st.sampled_from(weights))
    lines = ["rule {} -> {}{}".format(*rule) for rule in draw(st.lists(rules, max_size=6))]
    return parse_rules("\n".join(["classes k { a, b, c, d }", "trait x, y, z", "prior a 3", *lines]))


@settings(max_examples=60)
@given(draw_attribute_table(), st.sampled_from([1, 12]))
def test_independent_trait_fast_path_matches_enumeration(rules, logit_scale):
    layer, oracle = RuleLayer(rules), EnumerationOracle(rules, {})
    logits = torch.rand(8, len(layer.names), generator=torch.Generator().manual_seed(0)) * 2 - 1
    probabilities = (logit_scale * logits).sigmoid().double().requires_grad_()
    expected = oracle.compute_posterior(
        *unpack_likelihoods(rules, layer.names, probabilities)
    ) @ encode_worlds(oracle, layer.names)
    assume(expected.any())
    actual = IndependentTraitMarginals.from_distribution(CompiledDistribution(rules), probabilities)(
        probabilities
    )
    assert_close(actual, expected, atol=0, rtol=1e-9)
    assert torch.equal(layer(probabilities), actual)
    assert_close(*(torch.autograd.grad(out.square().sum(), probabilities) for out in (actual, expected)))
    assert_close(layer(probabilities.float()), expected.float(), atol=1e-5, rtol=0)


@settings(max_examples=60)
@given(RULE_FILE_STRATEGY, st.sampled_from(CONTEXT_STATES))
def test_values_and_gradients_match_enumeration(rules, contexts):
    layer, oracle = RuleLayer(rules, contexts), EnumerationOracle(rules, contexts)
    probabilities = generate_probabilities(layer)
    likelihoods, columns = (
        unpack_likelihoods(rules, layer.names, probabilities),
        encode_worlds(oracle, layer.names),
    )
    posterior = oracle.compute_posterior(*likelihoods)
    possible = posterior.sum(1) > 0

    actual, expected = layer(probabilities), posterior @ columns * possible[:, None]
    assert_close(actual, expected, atol=0, rtol=1e-9)
    projection = torch.randn(
        len(layer.names), generator=torch.Generator().manual_seed(1), dtype=torch.float64
    )
    assert_close(
        *(
            torch.autograd.grad((out @ projection).sum(), probabilities, retain_graph=True)
            for out in (actual, expected)
        )
    )
    assert_close(layer(probabilities.float()), expected.float(), atol=1e-5, rtol=0)

    likelihood = oracle.compute_likelihood(*likelihoods)[possible]
    actual, expected = (
        layer.semantic_loss(probabilities),
        -(likelihood @ oracle.relative_weights / likelihood.sum(1)).log(),
    )
    assert_close(actual[possible], expected)
    assert actual[~possible].isinf().all()
    assert_close(*(torch.autograd.grad(out.sum(), probabilities) for out in (actual, expected)))

    most_probable_world = layer.most_probable(probabilities)
    is_chosen = (most_probable_world[:, None] == columns).all(2)
    assert is_chosen[possible].sum(1).eq(1).all() and not most_probable_world[~possible].any()
    assert_close((posterior * is_chosen).sum(1), posterior.amax(1))


def test_most_probable_breaks_ties_with_valid_world():
    layer = RuleLayer(parse_rules("trait a, b, c\nrule exactly(1, a, b, c)"))
    assert layer.most_probable(torch.full((3,), 0.5)).sort().values.tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_300_low_probabilities_do_not_underflow(dtype):
    names = [f"t{index}" for index in range(300)]
    rules = f"classes all {{ x, y }}\ntrait {', '.join(names)}\nrule {' and '.join(names)}\nprior x 3"
    probabilities = torch.tensor([0.5, 0.5] + [1e-9] * 300, dtype=dtype, requires_grad=True)
    layer = RuleLayer(parse_rules(rules))
    assert layer(probabilities).tolist() == pytest.approx([0.75, 0.25] + [1] * 300, abs=1e-6)
    loss = layer.semantic_loss(probabilities)
    assert loss.item() == pytest.approx(-300 * math.log(1e-9), rel=1e-5)
    assert torch.autograd.grad(loss, probabilities)[0][2:].tolist() == pytest.approx([-1e9] * 300, rel=1e-3)


def test_saturated_sigmoids_have_finite_gradients():
    layer = RuleLayer(parse_rules("trait a, b, c\nrule a -> b\nrule b -> c @ 0.9"))
    logits = torch.cartesian_prod(*[torch.tensor([-200.0, -95, -80, 0, 30])] * 3).requires_grad_()
    for result in (layer(logits.sigmoid()), layer.semantic_loss(logits.sigmoid())):
        assert torch.autograd.grad(result.sum(), logits)[0].isfinite().all()


def test_columns_are_named_and_contexts_are_applied():
    layer = RuleLayer(HORSE_RULES, {"Region": "Europe"})
    assert layer.names == [
        "class.horse",
        "class.zebra",
        "class.cat",
        "hooves",
        "stripes",
        "size.small",
        "size.large",
    ]
    assert layer(torch.full((7,), 0.5)).tolist() == pytest.approx([0.5, 0, 0.5, 0.5, 0.5, 0.5, 0.5])
    with pytest.raises(UsageError, match="no context 'hooves'"):
        RuleLayer(HORSE_RULES, {"hooves": True})


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 3, 7)])
def test_leading_axes_are_preserved(shape):
    layer, probabilities = RuleLayer(HORSE_RULES), torch.rand(shape)
    assert layer(probabilities).shape == layer.most_probable(probabilities).shape == shape
    assert layer.semantic_loss(probabilities).shape == shape[:-1]


def test_output_dtype_and_device_match_input():
    layer, probabilities = RuleLayer(HORSE_RULES), torch.rand(4, 7)
    expected = layer(probabilities)
    assert_close(layer(probabilities.bfloat16()), expected.bfloat16(), atol=0.03, rtol=0)
    with torch.autocast("cpu"):
        assert_close(layer(probabilities), expected)
    assert_close(copy.deepcopy(layer).half().double()(probabilities.double()), layer(probabilities.double()))
    assert layer.to("meta")(probabilities.to("meta")).device.type == "meta"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_results_match_cpu():
    layer = RuleLayer(HORSE_RULES)
    probabilities = generate_probabilities(layer)
    results = []
    for device in ("cpu", "cuda"):
        device_layer, device_inputs = layer.to(device), probabilities.to(device)
        outputs = [
            device_layer(device_inputs),
            device_layer.semantic_loss(device_inputs),
            device_layer.most_probable(device_inputs),
        ]
        results.append([*outputs, *torch.autograd.grad(outputs[0].square().sum(), probabilities)])
    assert_close(*results, check_device=False)


def test_gradients_are_correct_after_first_call_in_inference_mode():
    layer, probabilities = RuleLayer(HORSE_RULES), torch.rand(2, 7, dtype=torch.float64) * 0.8 + 0.1
    with torch.inference_mode():
        layer(probabilities)
    assert torch.autograd.gradcheck(layer, probabilities.requires_grad_())


def test_nan_input_does_not_affect_other_cases():
    layer, probabilities = RuleLayer(HORSE_RULES), torch.rand(2, 7)
    expected = layer(probabilities)[1]
    probabilities[0, 3] = math.nan
    assert layer(probabilities)[0].isnan().all()
    assert layer.most_probable(probabilities)[0].isnan().all()
    assert_close(layer(probabilities)[1], expected)
    probabilities[1, 4] = -3
    with pytest.raises(UsageError, match="stripes lies outside"):
        layer(probabilities)


def test_wrong_shape_and_out_of_range_input_raise_usage_error():
    layer = RuleLayer(HORSE_RULES)
    with pytest.raises(UsageError, match="7 columns"):
        layer(torch.rand(2, 6))
    with pytest.raises(UsageError, match=r"stripes lies outside .* not logits"):
        layer(torch.tensor([0.2, 0.3, 0.5, 0.5, 2.5, 0.5, 0.5]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_label_gradient_is_exact_when_another_class_dominates(dtype):
    traits = [f"t{index}" for index in range(200)]
    rules = "".join(f"\ntrait {trait}\nrule a <-> {trait}" for trait in traits)
    layer = RuleLayer(parse_rules("classes part { a, b }" + rules))
    logits = torch.full((len(traits),), -3.0, dtype=dtype, requires_grad=True)
    layer.semantic_loss(torch.cat([logits.new_tensor([1, 0]), logits.sigmoid()])).backward()
    assert_close(logits.grad, logits.detach().sigmoid() - 1)


def test_layer_is_copyable_and_differentiable_after_inference_mode_and_jacrev():
    rules = parse_rules("classes k { a, b }\ntrait x\nrule a -> x @ 0.9")
    probabilities = torch.tensor([0.5, 0.5, 0.9], requires_grad=True)
    with torch.inference_mode():
        layer = RuleLayer(rules)
    torch.func.jacrev(layer)(probabilities)
    assert_close(copy.deepcopy(layer)(probabilities), RuleLayer(rules)(probabilities))
    gradients = (
        torch.autograd.grad(module.semantic_loss(probabilities), probabilities)
        for module in (layer, RuleLayer(rules))
    )
    assert_close(*gradients)
