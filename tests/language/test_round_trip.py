"""Round trips of random rules through `unparse` and `parse_rules`, with and without corruption."""

import random
import re
from fractions import Fraction

import pytest

from hybrid.language import RuleError, parse_rules, parser, unparse
from hybrid.language import formulas as f
from hybrid.language.statements import BOOLEAN, Claim, Expectation, Guard, Prior, Rule, Rules
from hybrid.language.taxonomy import Taxonomy

TRAITS = {"p": BOOLEAN, "Höhe": BOOLEAN, "size": ("small", "p", "7"), "answer": BOOLEAN}
CONTEXTS = {"seen": BOOLEAN, "region": ("small", "Europe")}


class RulesGenerator(random.Random):
    def generate_taxonomy(self):
        members, other_leaves, stack = {}, set(), ["root"]
        while stack:
            taxon_group = stack.pop()
            names = [f"{taxon_group}_{index}" for index in range(self.randint(1, 4))]
            stack += [name for name in names if len(name) < 10 and self.random() < 0.3]
            if self.random() < 0.5:
                other_leaves.add(f"other_{taxon_group}")
                names.insert(self.randint(0, len(names)), f"other_{taxon_group}")
            members[taxon_group] = tuple(names)
        return Taxonomy("root", members, frozenset(other_leaves))

    def generate_formula(self, atom_generators, depth=3):
        if not depth or self.random() < 0.25:
            return self.choice(atom_generators)()
        operands = tuple(self.generate_formula(atom_generators, depth - 1) for _ in range(self.randint(2, 3)))
        count = f.Count(self.choice(["at_most", "at_least", "exactly"]), self.randint(0, 3), operands[1:])
        pair = operands[:2]
        return self.choice(
            [f.Not(operands[0]), f.And(operands), f.Or(operands), f.Implies(*pair), f.Iff(*pair), count]
        )

    def generate_membership_atom(self, kind, variables):
        name, values = self.choice(list(variables.items()))
        return kind(name, tuple(self.sample(values, self.randint(1, len(values)))))

    def generate_trait_atom(self):
        return self.generate_membership_atom(f.Has, TRAITS)

    def generate_context_atom(self):
        return self.generate_membership_atom(f.Given, CONTEXTS)

    def generate_class_atom(self):
        return f.IsA(self.choice(self.names))

    def generate_world_formula(self, depth=3):
        return self.generate_formula(
            [
                self.generate_trait_atom,
                self.generate_context_atom,
                self.generate_class_atom,
                lambda: f.Truth(self.random() < 0.5),
            ],
            depth,
        )

    def generate_number(self):
        return self.randint(1, 999) * Fraction(10) ** self.choice([-40, -9, -3, 0, 25])

    def generate_signal(self):
        trait = self.generate_trait_atom()
        seen = f.Seen(trait.trait, trait.values[0])
        return self.choice([f.Probability(self.generate_world_formula(1)), seen, f.Novelty(), f.Conflict()])

    def generate_comparison(self):
        left, right = self.sample(
            [self.generate_signal(), self.generate_signal(), f.Number(self.generate_number())], 2
        )
        return f.Compare(left, self.choice(["=", "!=", "<", "<=", ">", ">="]), right)

    def generate_signal_formula(self):
        return self.generate_formula(
            [self.generate_comparison, self.generate_context_atom, lambda: f.Answer(self.choice(self.names))],
            2,
        )

    def generate_rules(self):
        taxonomy = self.generate_taxonomy()
        self.names = taxonomy.names
        facts = [("p", "true"), ("Höhe", "0.9"), ("size.7", ".5"), ("region", "small")]
        return Rules(
            taxonomy,
            TRAITS,
            CONTEXTS,
            rules=(
                Rule(self.generate_world_formula(), label="p"),
                Rule(
                    f.Or((self.generate_world_formula(), self.generate_trait_atom())),
                    Fraction(self.randint(1, 999), 1000),
                ),
            ),
            priors=(
                Prior(
                    self.choice(self.names),
                    self.generate_number(),
                    self.generate_formula([self.generate_context_atom], 2),
                ),
            ),
            confidence=Fraction(self.randint(6, 9), 10),
            guards=(Guard(self.generate_signal_formula()),),
            claims=(
                Claim("prove", self.generate_signal_formula(), label="root"),
                Claim("possible", self.generate_world_formula()),
            ),
            tests=(
                Expectation(tuple(self.sample(facts, self.randint(0, 4))), self.generate_signal_formula()),
            ),
        )


def test_unparse_round_trips():
    for seed in range(300):
        rules = RulesGenerator(seed).generate_rules()
        reparsed = parse_rules(unparse(rules))
        assert reparsed == rules
        assert (reparsed.taxonomy.leaves, reparsed.trait_values) == (
            rules.taxonomy.leaves,
            rules.trait_values,
        )


def test_cached_shapes_match_uncached_parser(monkeypatch):
    texts = [unparse(RulesGenerator(seed).generate_rules()) for seed in range(50)]
    cached = list(map(parse_rules, texts))
    monkeypatch.setattr(parser, "_MAX_CACHED_SHAPE_TOKENS", 0)
    assert list(map(parse_rules, texts)) == cached


@pytest.mark.parametrize("seed", range(5))
def test_corrupted_file_round_trips_or_reports_correct_locations(seed):
    generator = RulesGenerator(seed)
    invalid_tokens = [
        *'(){},:@%"#.=<-\n\0²→',
        "...",
        "in",
        "class",
        "rule",
        "test",
        "not",
        "1e999",
        "-1",
        "a.b",
        "",
    ]
    rejected_count = 0
    for _ in range(20):
        words = re.findall(r"\w+|\W", unparse(generator.generate_rules()))
        for _ in range(10):
            corrupted = words.copy()
            for _ in range(3):
                corrupted[generator.randrange(len(words))] = generator.choice(
                    generator.choice([invalid_tokens, words])
                )
            try:
                rules = parse_rules(text := "".join(corrupted))
            except RuleError as error:
                rejected_count += 1
                for diagnostic in error.problems:
                    assert text.split("\n")[diagnostic.line - 1][diagnostic.column - 1 :].startswith(
                        diagnostic.offending_text
                    )
                    assert diagnostic.hint in str(error).replace("\ufffd", "\0")
            else:
                assert parse_rules(unparse(rules)) == rules
    assert rejected_count > 100
