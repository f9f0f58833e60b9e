"""Small random rule files that use the whole language."""

from random import Random

TAXONOMIES = [
    ("", [], []),
    ("classes r { a, b, c }", ["a", "b", "c"], ["a", "b", "c"]),
    ("classes r { g { a, b, ... }, c }", ["a", "b", "c", "g", "other_g", "r"], ["a", "b", "c", "g"]),
    ("classes r { g { h { a }, b }, c, d, ... }", ["a", "b", "c", "d", "g", "h"], ["a", "c", "g", "h"]),
]
TRAITS = ["x", "y", "size = s", "size != l", "size in {s, l}"]
CONTEXTS = ["night", "site = 1", "site in {2, 3}"]


def generate_formula(random, generate_atom, depth):
    if depth == 0 or random.random() < 0.25:
        return random.choice(["", "", "not "]) + generate_atom()
    if random.random() < 0.1:  # a tautology that mentions an atom: an unset context must still disable it
        tautology = random.choice(["(true or {})", "at_least(0, {})"]).format(generate_atom())
        return f"({tautology} and {generate_formula(random, generate_atom, depth - 1)})"
    kind = random.choice(["and", "or", "or", "->", "->", "<->", "count"])
    if kind == "count":
        operands = [generate_formula(random, generate_atom, depth - 1) for _ in range(random.randint(2, 3))]
        count_kind = random.choice(["at_most", "at_least", "exactly"])
        return f"{count_kind}({random.randint(0, len(operands))}, {', '.join(operands)})"
    left, right = (generate_formula(random, generate_atom, depth - 1) for _ in range(2))
    return f"({left} {kind} {right})"


def generate_rule_file(seed):
    random = Random(seed)
    choose = random.choice
    classes, names, answers = choose(TAXONOMIES)
    contexts = CONTEXTS[: choose([0, 1, 3, 3])]

    def generate_world_formula(depth):
        return generate_formula(
            random, lambda: choose(choose([TRAITS, TRAITS, names or TRAITS, contexts or TRAITS])), depth
        )

    def generate_signal():
        other_signals = ["seen(x)", "seen(size = s)", "seen(size = m)", "novelty", "conflict"]
        return choose(
            [
                f"p({generate_world_formula(0)})",
                f"p({generate_world_formula(0)})",
                f"p({generate_world_formula(1)})",
                choose(other_signals),
            ]
        )

    def generate_comparison():
        other = choose([generate_signal(), *["0", "0.1", "0.2", "0.5", "0.8", "0.9", "1"]])
        compared = f"{generate_signal()} {choose(['<', '<=', '>', '>=', '<=', '>=', '=', '!='])} {other}"
        return choose([compared] * 6 + contexts)

    def generate_signal_formula():
        premise = (
            f"answer({choose(answers)})"
            if answers and random.random() < 0.8
            else f"{generate_signal()} > 0.5"
        )
        connective = choose(["->", "->", "->", "and", "or"])
        return f"{premise} {connective} {generate_formula(random, generate_comparison, 1)}"

    def generate_statements(max_count, generate_statement):
        return [generate_statement() for _ in range(random.randint(0, max_count))]

    lines = [
        classes,
        "trait x, y",
        "trait size in {s, m, l}",
        *["context night", "context site in {1, 2, 3}"][: len(contexts)],
        f"confidence {choose([0.8, 0.9])}",
        *generate_statements(4, lambda: f"rule {generate_world_formula(1)} -> {generate_world_formula(1)}"),
        *generate_statements(1, lambda: f"rule {generate_world_formula(2)}"),
        *generate_statements(
            3,
            lambda: (
                f"rule {generate_world_formula(1)} -> {choose(TRAITS)} @ {choose([0.9, 0.9, 0.1, 0.7, 0.5])}"
            ),
        ),
        *generate_statements(1, lambda: f"prior {choose(names)} 3" if names else ""),
        *generate_statements(2, lambda: f"guard {generate_signal_formula()}" if answers else ""),
        *generate_statements(3, lambda: f"{choose(['prove', 'possible'])} {generate_world_formula(2)}"),
        *generate_statements(2, lambda: f"{choose(['prove', 'possible'])} {generate_signal_formula()}"),
    ]
    return "\n".join(lines)
