from itertools import product
from random import Random

import pytest

import hybrid
from hybrid.errors import HybridError
from hybrid.language import parse_rules
from hybrid.language.evaluation import evaluate_formula
from hybrid.language.quantification import quantify_unset_contexts
from tests.verification.random_files import generate_formula

DECLARATIONS = "context a, b, c\ncontext site in {1, 2, 3}\n"
ATOMS = ["a", "b", "c", "site = 1", "site != 2", "site in {2, 3}"]


@pytest.mark.parametrize("seed", range(150))
def test_expansion_holds_iff_every_completion_holds(seed):
    random = Random(seed)
    rules = parse_rules(f"{DECLARATIONS}prove {generate_formula(random, lambda: random.choice(ATOMS), 3)}")
    original = rules.claims[0].formula
    expanded = quantify_unset_contexts(original, rules)

    def evaluate_in_state(formula, values):
        state = dict(zip(rules.contexts, values, strict=True))
        return evaluate_formula(formula, lambda atom: state[atom.context] in atom.values)

    for given in product(*((None, *values) for values in rules.contexts.values())):
        choices = [
            domain if value is None else [value]
            for value, domain in zip(given, rules.contexts.values(), strict=True)
        ]
        assert evaluate_in_state(expanded, given) == all(
            evaluate_in_state(original, values) for values in product(*choices)
        )


def make_rules_with_contexts(context_count, guard):
    names = [f"x{index}" for index in range(context_count)]
    declarations = f"classes pet {{cat, dog}}\ntrait fur\ncontext {', '.join(names)}\n"
    return parse_rules(
        f"{declarations}guard {guard(names)}\nprove answer(cat) and x0 -> seen(fur) > 0.6"
    ), names


@pytest.mark.parametrize(
    "guard",
    [
        lambda names: f"answer(cat) and ({' or '.join(names)}) -> seen(fur) > 0.6",
        lambda names: f"answer(cat) and at_least(1, {', '.join(names)}) -> seen(fur) > 0.6",
        lambda names: " and ".join(
            f"(answer(cat) and p(cat and {name}) > 0.5 -> seen(fur) > 0.6)" for name in names
        ),
    ],
)
def test_guard_supports_many_contexts(guard):
    rules, names = make_rules_with_contexts(40, guard)
    all_false = dict.fromkeys(names, False)
    cases = [{}, {"fur": 0.9}, all_false, all_false | {"x7": None}, all_false | {"x7": True}]
    verdicts = hybrid.reason(rules, [{"cat": True, **case} for case in cases])
    assert [verdict.answer for verdict in verdicts] == [None, "cat", "cat", None, None]
    assert hybrid.verify(rules).ok


def test_expansion_beyond_case_limit_is_rejected():
    rules, _ = make_rules_with_contexts(
        40, lambda names: f"exactly(20, {', '.join(names)}) -> seen(fur) > 0.6"
    )
    with pytest.raises(HybridError, match=r"x0, x1.*split it"):
        hybrid.reason(rules, {})
