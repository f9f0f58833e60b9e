import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from torch.testing import assert_close

from hybrid import Program, RuleLayer, parse_rules, read_rules, reason
from hybrid.errors import UsageError
from hybrid.io.paths import get_bundled_path
from hybrid.language.evidence import override_evidence, read_cases, read_evidence
from tests.reasoning.oracle import EnumerationOracle, generate_evidence

RULES = parse_rules("""
classes animal { equid { horse, zebra }, cat }
trait hooves, stripes
trait size in {small, medium, large}
context region in {africa, europe}
rule hoofed: hooves <-> equid
rule barcode: zebra -> stripes @ 0.9
rule stripes -> size != small @ 0.8
rule abroad: region = europe -> not zebra
prior horse 4
""")
SITE_SIZES = {"class": 3, "hooves": 2, "stripes": 2, "size": 3}


@pytest.fixture(scope="module")
def program():
    return Program(RULES)


def compute_log_evidence(run_model):
    return -TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(config_enumerate(run_model), lambda: None)


def test_posterior_and_gradients_match_pyro_enumeration(program):
    logits = {
        name: torch.randn(size, dtype=torch.float64, requires_grad=True) for name, size in SITE_SIZES.items()
    }
    trust = {name: torch.rand((), dtype=torch.float64, requires_grad=True) for name in SITE_SIZES}
    observed = {f"{name}.reading": logits[name].softmax(0) for name in SITE_SIZES}

    def enumerate_log_evidence(given):
        return compute_log_evidence(lambda: pyro.condition(program, observed | given)(trust=trust))

    expected = torch.stack(
        [enumerate_log_evidence({"class": torch.tensor(leaf)}) for leaf in range(3)]
    ) - enumerate_log_evidence({})
    log_class, *log_traits = (trust[name] * logits[name].log_softmax(0) for name in SITE_SIZES)
    actual = program.log_posterior(log_class[None], torch.cat(log_traits)[None])[0]
    assert_close(actual, expected)
    inputs = [*logits.values(), *trust.values()]
    assert_close(*(torch.autograd.grad(out[1], inputs) for out in (actual, expected)))


def test_posterior_matches_handwritten_pyro_model():
    def run_reference_model():
        zebra = pyro.sample("zebra", dist.Bernoulli(0.2))
        stripes = pyro.sample("stripes", dist.Bernoulli(0.5 + 0.4 * zebra))
        pyro.sample("seen", dist.Bernoulli(0.3 + 0.4 * stripes), obs=torch.tensor(1.0))

    rules = parse_rules("classes e {horse, zebra}\ntrait stripes\nrule zebra -> stripes @ 0.9\nprior horse 4")
    marginals = TraceEnum_ELBO(max_plate_nesting=0).compute_marginals(
        config_enumerate(run_reference_model), lambda: None
    )
    posterior = Program(rules).believe(read_evidence(rules, {"stripes": 0.7}))
    assert posterior.leaves[0, 1] == pytest.approx(marginals["zebra"].probs.item(), abs=1e-6)
    assert posterior.traits[0, 1] == pytest.approx(marginals["stripes"].probs.item(), abs=1e-6)


def test_sample_frequencies_match_world_probabilities(program):
    with pyro.plate("cases", 20_000):
        samples = program({"region": "africa"}, trust={"hooves": 8.0})
    worlds = ((samples["class"] * 2 + samples["hooves"]) * 2 + samples["stripes"]) * 3 + samples["size"]
    probabilities = EnumerationOracle(RULES, {"region": "africa"}).world_probabilities
    frequencies = worlds.bincount(minlength=len(probabilities)) / len(worlds)
    assert_allclose(frequencies, probabilities / probabilities.sum(), atol=0.01)
    assert not frequencies[probabilities == 0].any()
    assert samples["hooves.reading"].gather(1, samples["hooves"][:, None]).mean() == pytest.approx(
        0.9, abs=0.01
    )


def test_observe_can_be_extended_and_enumerated(program):
    evidence = read_cases(RULES, [{"stripes": 0.9}, {"hooves": 0.2}])
    log_class, log_trait = torch.tensor(evidence.log_class), torch.tensor(evidence.log_trait)

    def run_model():
        with pyro.plate("cases", 2):
            program.observe(log_class, log_trait)

    marginals = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(
        config_enumerate(run_model), lambda: None
    )
    assert_allclose(marginals["class"].probs, program.believe(evidence).leaves)

    class ExtendedProgram(Program):
        def observe(self, *arguments):
            inner = poutine.trace(super().observe)
            upward_pass = inner(*arguments)
            leaf = inner.trace.nodes["class"]["value"]
            pyro.sample("neighs", dist.Bernoulli(torch.tensor([0.8, 0.4, 0.1])[leaf]), obs=torch.tensor(1.0))
            return upward_pass

    expected = program.believe(evidence).leaves * [0.8, 0.4, 0.1]
    assert_allclose(
        ExtendedProgram(RULES).believe(evidence).leaves, expected / expected.sum(1, keepdims=True), 1e-6
    )


def test_sample_sites_are_hidden_from_enclosing_trace(program):
    trace = poutine.trace(lambda: program.log_posterior(torch.zeros(1, 3), torch.zeros(1, 7))).get_trace()
    assert not trace.stochastic_nodes


def test_batch_supports_mixed_contexts_and_invalid_cases(program):
    cases = [{"region": "europe"}, {"stripes": 0.9}, {"hooves": 0.3}, {"region": "europe", "zebra": True}]
    evidence = read_cases(RULES, cases)
    evidence.log_trait[2, 0] = math.nan
    posterior = program.believe(evidence)
    for case in (0, 1, 3):
        assert_allclose(posterior.leaves[case], program.believe(read_evidence(RULES, cases[case])).leaves[0])
    assert np.isnan(posterior.leaves[2]).all() and np.isnan(posterior.conflict[2])
    assert posterior.impossible.tolist() == [False, False, False, True]
    assert np.isfinite(program.effects(evidence, ["horse"] * 4)[2]).all()
    assert program.believe(read_cases(RULES, [])).leaves.shape == (0, 3)


def test_concurrent_inference_matches_sequential_inference(program):
    batches = [generate_evidence(RULES, {}, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as executor:
        posteriors = list(executor.map(program.believe, batches))
    for evidence, posterior in zip(batches, posteriors, strict=True):
        assert_allclose(posterior.leaves, program.believe(evidence).leaves)


def test_posterior_is_exact_when_likelihoods_underflow():
    rules = parse_rules("classes all {x, y}\ntrait a, b\nrule x -> a and b\nrule y -> a and not b")
    evidence = read_evidence(rules, {})
    evidence.log_trait[:] = [0, -5000, 0, math.log(3)]
    posterior = Program(rules).believe(evidence)
    assert_allclose(posterior.leaves, [[0.75, 0.25]])
    assert not posterior.impossible[0] and 0.999 < posterior.conflict[0] < 1


def test_traitless_and_unsatisfiable_rule_files_are_handled():
    rules = parse_rules("classes all {x, y}\nprior x 3")
    assert_allclose(Program(rules).believe(read_evidence(rules, {})).leaves, [[0.75, 0.25]])
    assert_allclose(Program(rules).effects(read_evidence(rules, {}), ["x"]), [[math.log(3)]])
    rules = parse_rules("trait a\nrule a\nrule not a")
    [core] = Program(rules).clashes(read_evidence(rules, {})).values()
    assert str(core) == "no world keeps `a` (line 2) and `not a` (line 3)"
    with pytest.raises(UsageError, match="cannot sample"):
        Program(rules)()


@pytest.mark.parametrize(
    ("facts", "expected_facts", "expected_rules"),
    [
        (
            {"horse": True, "hooves": False, "size": "large", "region": "europe"},
            ["horse", "not hooves"],
            ["hoofed"],
        ),
        ({"cat": False, "hooves": False}, ["equid", "not hooves"], ["hoofed"]),
        ({"zebra": True, "region": "europe"}, ["zebra", "region = europe"], ["abroad"]),
        (
            {"horse": False, "hooves": True, "region": "europe"},
            ["not horse", "hooves", "region = europe"],
            ["hoofed", "abroad"],
        ),
        ({"horse": True, "equid": True, "cat": True, "stripes": True}, ["horse", "cat"], []),
        ({"class": "horse", "zebra": 1}, ["horse", "zebra"], []),
        ({"animal": False, "cat": True}, ["no class"], []),
    ],
)
def test_unsat_core_contains_only_necessary_facts_and_rules(program, facts, expected_facts, expected_rules):
    [core] = program.clashes(read_evidence(RULES, facts)).values()
    assert (list(core.facts), [rule.name for rule in core.rules]) == (expected_facts, expected_rules)


def test_override_conflicting_with_row_class_yields_unsat_core(program):
    rows = read_cases(RULES, [{"cat": True}, {"zebra": True}, {"class.horse": 0.5, "class.zebra": 0.5}])
    cores = program.clashes(override_evidence(RULES, rows, {"cat": True}))
    assert {case: core.facts for case, core in cores.items()} == {
        1: ("zebra", "cat"),
        2: ("equid", "cat"),
    }


def test_conflict_on_bundled_rules_matches_expected_values():
    rules = read_rules(get_bundled_path("rules", "mammals.rules"))
    program = Program(rules)

    def compute_conflict(**facts):
        return program.believe(read_evidence(rules, facts)).conflict[0]

    assert (
        compute_conflict() == compute_conflict(hooves=0.5) == compute_conflict(hooves=0.99, horse=0.99) == 0
    )
    assert compute_conflict(zebra=0.99, stripes=0.99, region="europe") == 0, (
        "a low prior must not count as conflict"
    )
    assert compute_conflict(horse=0.999, hooves=False) == pytest.approx(1 - 0.001 / 0.999)
    assert (
        compute_conflict(horse=True, hooves=0.2)
        == compute_conflict(horse=True, hooves=0.2, tusks=0.5)
        == pytest.approx(0.75)
    )
    assert compute_conflict(horse=True, hooves=False) == 1


def test_effects_are_exact_when_likelihoods_underflow():
    rules = parse_rules("classes all {x, y, z}\ntrait a\nrule y -> a\nrule z -> a @ 0.9")
    evidence = read_evidence(rules, {})
    evidence.log_trait[:], evidence.log_class[:] = [0, -5000], [0, -900, 0]
    # y scores -5900 with its rule and -900 + log 0.5 without; the others total 0.6, or 1 without z's rule.
    expected = [[-5000 - math.log(0.5), -math.log(0.6)]]
    assert_allclose(Program(rules).effects(evidence, ["y"]), expected)
    assert_allclose(Program(rules).effects(evidence, ["x"]), [[0, math.log(5)]], atol=1e-9)
    evidence.log_class[0, 2] = -math.inf
    assert_allclose(Program(rules).effects(evidence, ["x"]), [[5000 + math.log(0.5), 0]], atol=1e-9)


@pytest.mark.parametrize("operator", ["<", "<=", "=", ">=", ">"])
@pytest.mark.parametrize("signal", ["seen(t)", "p(t)", "p(t and b)", "p(size != l)"])
def test_signal_equal_to_guard_threshold_compares_equal(signal, operator):
    for percent in range(5, 100, 5):
        header = "classes a {b, c}\ntrait t\ntrait size in {s, m, l}\n"
        rules = parse_rules(f"{header}guard {signal} {operator} {percent / 100}")
        verdict = reason(rules, {"b": True, "t": percent / 100, "size.l": (100 - percent) / 100})
        assert (verdict.answer == "b") == ("=" in operator), percent


def test_probability_equal_to_confidence_threshold_is_accepted():
    for percent in range(51, 100):
        rules = parse_rules(f"classes a {{g {{b, c, d}}, e}}\nconfidence {percent / 100}")
        verdicts = reason(rules, [{"class.b": percent / 100}, {"class.e": (100 - percent) / 100}])
        assert [verdict.answer for verdict in verdicts] == ["b", "g"], percent


def test_rule_path_and_numpy_input_are_accepted():
    path = get_bundled_path("rules", "mammals.rules")
    layer = RuleLayer(path)
    probabilities = np.random.default_rng(0).random((2, len(layer.names)))
    assert Program(path).rules == layer.rules == read_rules(path)
    assert_close(layer(probabilities), layer(torch.from_numpy(probabilities)))


def test_unpickled_program_samples_and_reports_invalid_arguments():
    rules = parse_rules("classes k { a, b }\ntrait Dark_Line")
    program = pickle.loads(pickle.dumps(Program(rules)))
    assert program(trust={"dark_line": 1e9})["Dark_Line.reading"].max() > 0.999
    with pytest.raises(UsageError, match="did you mean Dark_Line"):
        program(trust={"dark_lime": 2})
    with pytest.raises(UsageError, match=r"need \(B, 2\) and \(B, 2\)"):
        program.log_posterior(torch.zeros(4, 3), torch.zeros(4, 2))
    with pytest.raises(UsageError, match="evidence is a mapping"):
        reason(rules, "dark_line")
