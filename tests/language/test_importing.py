import random
from fractions import Fraction
from itertools import product
from math import prod

import pytest

import hybrid
from benchmarks import published_rules
from hybrid.errors import HybridError
from hybrid.language import parse_rules, read_rules
from hybrid.language.evaluation import holds_in_world
from hybrid.language.importing import import_rules


@pytest.fixture
def import_lines(tmp_path):
    def import_text(name, text, **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return [line for line in import_rules(tmp_path / name, **options).splitlines()[1:] if line]

    return import_text


@pytest.mark.parametrize("seed", range(20))
def test_imported_rules_are_equivalent_to_clauses(import_lines, seed):
    rng = random.Random(seed)
    clauses = [rng.choices([-4, -3, -2, -1, 1, 2, 3, 4], k=rng.randint(0, 4)) for _ in range(6)]
    body = "".join(f"{literal}{rng.choice([' ', chr(10)])}" for clause in clauses for literal in (*clause, 0))
    rules = parse_rules("\n".join(import_lines("x.CNF", f"c 4 variables\np cnf 4 6\n{body}\n%\n0\n")))
    for values in product([False, True], repeat=4):
        world = dict(zip(rules.traits, values, strict=True))
        expected = [
            any(values[abs(literal) - 1] == (literal > 0) for literal in clause) for clause in clauses
        ]
        assert [holds_in_world(rule.formula, world, rules.taxonomy) for rule in rules.rules] == expected


def test_variables_take_names_from_comments_or_a_file(import_lines, tmp_path):
    text = "c 2 green light\nc 1 red\np cnf 2 1\n-1 -2 0"
    assert import_lines("x.cnf", text, soft=0.9) == [
        "trait red, green_light",
        "rule not (red and green_light) @ 0.9",
    ]
    (tmp_path / "names").write_text("2\tnot\n1\tStop!\n")
    assert import_lines("x.cnf", text, names=tmp_path / "names")[0] == "trait Stop, not_"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `p cnf"),
        ("1 2 0", ":1: expected `p cnf"),
        ("p cnf 2 1\n1 3 0", ":2: '3' is not a number from -2 to 2"),
        ("p cnf 2 2\n1 2 0", "declares 2 clauses, and there are 1"),
        ("p cnf 2 3\n1 2 0\n-1", "declares 3 clauses, and there are 2"),
        ("p cnf 2 1\n1 2 0\n-1", "declares 1 clauses, and there are 2"),
        ("p cnf 1 0\nc p weight 1 0.9 0", ":2: literal 1 has a weight w and -1 has none"),
        ("p cnf 1 0\nc p weight 2 0.9 0", ":2: 2 is not a literal"),
        ("p cnf 1 0\nc p weight 1 -1 0", ":2: literal 1 has the negative weight -1"),
        ("p cnf 1 0\nc p weight 1 1 0\nc p weight 1 2 0", ":3: literal 1 has another weight at .*:2"),
        ("p cnf 1 0\nc p weight 1 1/0 0", ":2: expected `c p weight"),
        ("p cnf 1 0\nc p weight 1 0,9 0", ":2: expected `c p weight"),
        ("p cnf 1 0\nc p weight 1 0.5 0.5 0", ":2: expected `c p weight"),
        ("p cnf 1 0\nc weights 1e-200 1e200", "variable 1 differ by more than 1e300"),
        ("p cnf 2 0\nc weights 0.1 0.9", ":2: `c weights` needs 4 numbers"),
        ("p cnf 2 0\nc p show 1 0", ":2: rules cannot express a projection"),
        ("c ind 2 0\np cnf 2 0", ":1: rules cannot express a projection"),
        ("p cnf 99999999999 0", "exceeds the limits"),
    ],
)
def test_malformed_dimacs_is_rejected(import_lines, text, message):
    with pytest.raises(HybridError, match=message):
        import_lines("x.cnf", text)


def test_last_clause_needs_no_terminator(import_lines, caplog):
    assert import_lines("x.cnf", "p cnf 2 2\n1 0\n-1 2\n") == ["trait x1, x2", "rule x1", "rule x1 -> x2"]
    assert "does not end in 0" in caplog.text


def test_literal_weights_become_soft_rules(import_lines):
    text = "c weights follow\np cnf 4 0\nc p show 1 2 0\nc p show 3 4 0\nc weights 0.9 0.1 1 3 2 2 0 1\n"
    assert import_lines("x.cnf", text)[1:] == ["rule x1 @ 0.9", "rule x2 @ 0.25", "rule not x4"]


@pytest.mark.parametrize("seed", range(10))
def test_literal_weights_give_the_weighted_model_count(import_lines, seed):
    rng, literals = random.Random(seed), [-4, -3, -2, -1, 1, 2, 3, 4]
    clauses = [[rng.randint(1, 4), *rng.sample(literals, 2)] for _ in range(3)]  # all true is a model
    texts = {literal: rng.choice(["0.3", ".7", "1", "2", "1/3", "1e-30", "5E+20"]) for literal in literals}
    texts[-rng.randint(1, 4)] = "0"
    lines = ["p cnf 4 3", *(f"c p weight {literal} {text} 0" for literal, text in texts.items())]
    lines += [" ".join(map(str, [*clause, 0])) for clause in clauses]
    probabilities = hybrid.reason(parse_rules("\n".join(import_lines("x.cnf", "\n".join(lines))))).p

    weights = {
        model: prod(Fraction(texts[literal]) for literal in model)
        for model in product(*((variable, -variable) for variable in range(1, 5)))
        if all(set(clause) & set(model) for clause in clauses)
    }
    for variable in range(1, 5):
        expected = sum(weight for model, weight in weights.items() if variable in model) / sum(
            weights.values()
        )
        assert probabilities[f"x{variable}"] == pytest.approx(float(expected), rel=1e-9, abs=0)


TABLE = """id,Size,Species,long neck,seen,Owl
1,Small,owl,no,x,90%
2,LARGE,grey+heron,TRUE,,0.25
3,large.,swan,1,,?
"""


def test_each_cell_type_is_converted(import_lines):
    assert import_lines("birds.csv", TABLE) == [
        "classes birds { owl, grey_heron, swan }",
        "trait Size in {Small, LARGE}",
        "trait long_neck, seen, Owl_2",
        "rule owl -> Size = Small",
        "rule grey_heron or swan -> Size = LARGE",
        "rule owl -> not long_neck",
        "rule grey_heron or swan -> long_neck",
        "rule owl -> seen",
        "rule grey_heron or swan -> not seen",
        "rule owl -> Owl_2 @ 0.9",
        "rule grey_heron -> not Owl_2 @ 0.75",
    ]


def test_soft_weight_does_not_override_cell_probabilities(import_lines):
    lines = import_lines("x.csv", ",a\nb,1\nc,0\nd,0.99", soft=0.95)
    assert lines[2:] == ["rule b -> a @ 0.95", "rule c -> not a @ 0.95", "rule d -> a @ 0.99"]


def test_integers_above_one_require_numbers_option(import_lines):
    text = "class,legs\nowl,2\ncat,4\nsnake,0\nalien,-1"
    with pytest.raises(HybridError, match=r"x\.csv:2: is 2 per cent, or a value"):
        import_lines("x.csv", text)
    assert import_lines("x.csv", text, numbers="values")[1:3] == [
        "trait legs in {2, 4, 0}",
        "rule owl -> legs = 2",
    ]
    assert import_lines("x.csv", text, numbers="percent")[2] == "rule owl -> not legs @ 0.98"
    assert import_lines("x.csv", "class;fur\ncat;87,5\nowl;1")[2:] == [
        "rule cat -> fur @ 0.875",
        "rule owl -> not fur @ 0.99",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,a\nx,yes\ny,no\nz,ys", ":4: a is 'ys'"),
        ("class,a\nx,0.5\ny,150%", ":3: a is '150%'"),
        ("class,a\nx,1\nX,0", ":3: 'X' already has a row, at line 2"),
        ("class,a\nx,0.5\ny,0.7\nz,1.2", ":4: is 1.2 per cent"),
        ("class,a\nx,1\ny,0\nTotal,1", ":4: 'Total' looks like a row of totals"),
        ("class,a\n,1", ":2: this row names no class"),
        ("class,a\n", "a row for each class"),
        ("a,b\n1,0\n0,1", "the first column holds numbers"),
    ],
)
def test_malformed_table_is_rejected(import_lines, text, message):
    with pytest.raises(HybridError, match=message):
        import_lines("x.csv", text)


def test_cell_text_cannot_inject_statements(import_lines):
    rules = parse_rules("\n".join(import_lines("x.csv", 'class,"a\nrule false"\n"} include ""y""",1')))
    assert (rules.taxonomy.leaves, list(rules.traits), len(rules.rules)) == (
        ("include_y",),
        ["a_rule_false"],
        1,
    )


def test_import_command_does_not_overwrite_edited_file(run_cli, tmp_path):
    table, output = tmp_path / "birds.csv", tmp_path / "birds.rules"
    table.write_text(TABLE)
    assert run_cli("import", table, "--output", output).exit_code == 0
    assert read_rules(output) == parse_rules(run_cli("import", table).stdout)
    output.write_text("# edited")
    assert run_cli("import", table, "--output", output).exit_code == 2
    assert output.read_text() == "# edited"


def test_published_rule_sets_are_imported(data_directory):
    road = parse_rules(published_rules.import_road_r_rules(data_directory))
    assert (len(road.traits), len(road.rules)) == (41, 243)
    awa = parse_rules(published_rules.import_awa_rules(data_directory))
    rows = (data_directory / "awa" / "predicate-matrix-binary.txt").read_text().splitlines()
    for leaf, row in zip(awa.taxonomy.leaves, rows, strict=True):
        world = {
            "class": leaf,
            **{trait: cell == "1" for trait, cell in zip(awa.traits, row.split(), strict=True)},
        }
        assert all(holds_in_world(rule.formula, world, awa.taxonomy) for rule in awa.rules)
    opposite = {name: value if name == "class" else not value for name, value in world.items()}
    assert sum(not holds_in_world(rule.formula, opposite, awa.taxonomy) for rule in awa.rules) == 85


def test_plus_and_minus_signs_are_preserved(import_lines):
    lines = import_lines("samples.csv", "sample,rhesus,blood\na,+,A+\nb,-,A-\nc,?,O+\n")
    assert {"trait blood in {A_plus, A_minus, O_plus}", "rule a -> rhesus", "rule b -> not rhesus"} <= set(
        lines
    )
