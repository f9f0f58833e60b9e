"""Whole-process time and peak memory of `hybrid verify`: `python -m benchmarks.verification [NAME…]`."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks import published_rules
from hybrid.io.paths import get_bundled_path


def generate_rules(*, classes=1000, rules=10_000, traits=300, soft_fraction=0.3, linked=False, seed=0) -> str:
    """Returns a rule file that is consistent with a random class-trait matrix, with guards and claims.

    Most rules describe a class or taxon group. With `linked`, half of them instead imply a trait or some
    classes from three traits, so that they apply to every class and the constraint graph is connected.
    """
    random = Random(seed)
    groups = {f"g{start // 25}": range(start, min(start + 25, classes)) for start in range(0, classes, 25)}
    group_traits = [[random.random() < 0.15 for _ in range(traits)] for _ in groups]
    class_traits = [
        [is_typical != (random.random() < 0.02) for is_typical in group_traits[class_index // 25]]
        for class_index in range(classes)
    ]
    classes_by_trait = [
        {class_index for class_index in range(classes) if class_traits[class_index][trait_index]}
        for trait_index in range(traits)
    ]

    def format_literal(class_index, trait_index):
        return f"t{trait_index}" if class_traits[class_index][trait_index] else f"not t{trait_index}"

    def generate_rule():
        class_index, trait_index = random.randrange(classes), random.randrange(traits)
        rule_kind, literal = random.random(), format_literal(class_index, trait_index)
        if linked and rule_kind < 0.5:
            premise = random.sample(range(traits), 3)
            exceptions = (
                set.intersection(*(classes_by_trait[index] for index in premise))
                - classes_by_trait[trait_index]
            )
            outcomes = [
                f"t{trait_index}",
                *sorted({f"g{index // 25}" for index in exceptions}),
                f"c{class_index}",
            ]
            return f"{' and '.join(f't{index}' for index in premise)} -> {' or '.join(outcomes)}"
        if rule_kind > 0.99 and classes_by_trait[trait_index]:
            group_names = sorted({f"g{member // 25}" for member in classes_by_trait[trait_index]})
            return f"t{trait_index} -> {' or '.join(group_names)}"
        if (
            rule_kind > 0.9
            and len({class_traits[member][trait_index] for member in groups[f"g{class_index // 25}"]}) == 1
        ):
            return f"g{class_index // 25} -> {literal}"
        if rule_kind > 0.8:
            condition = random.choice(["night", f"t{random.randrange(traits)}"])
            return f"c{class_index} and {condition} -> {literal}"
        return f"c{class_index} -> {literal}"

    members = (
        f"  {name} {{ {', '.join(f'c{class_index}' for class_index in class_range)} }}"
        for name, class_range in groups.items()
    )
    lines = ["classes thing {", *members, "}", "context night"]
    lines += [f"trait t{trait_index}" for trait_index in range(traits)]
    lines += [
        f"rule {generate_rule()}{' @ 0.9' * (random.random() < soft_fraction)}" for _ in range(rules - 10)
    ]
    for class_index in random.sample(range(classes), 10):
        trait_index = random.randrange(traits)
        lines += [
            f"rule c{class_index} -> {format_literal(class_index, trait_index)}",
            f"guard answer(g{class_index // 25}) -> seen(t{trait_index}) < 0.9 and p(c{class_index}) < 0.99",
            f"prove answer(c{class_index}) -> p({format_literal(class_index, trait_index)}) >= 0.8",
            f"possible c{class_index} and {format_literal(class_index, trait_index)}",
        ]
    return "\n".join([*lines, "prove p(c0 and c1) = 0"]) + "\n"


def generate_rule_table(*, classes=1000, traits=100, weight="", seed=0) -> str:
    """Returns a rule file with one rule per class and trait. The defaults give the maximum rule count."""
    random = Random(seed)
    lines = [f"classes thing {{ {', '.join(f'c{class_index}' for class_index in range(classes))} }}"]
    for trait_index in range(traits):
        lines += [f"trait t{trait_index}"]
        lines += [
            f"rule c{class_index} -> {random.choice(['', 'not '])}t{trait_index}{weight}"
            for class_index in range(classes)
        ]
    return "\n".join(lines)


BENCHMARK_FILES = {
    "bundled": (lambda: get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8"), 6),
    "road-r": (published_rules.import_road_r_rules, 10),
    "awa": (published_rules.import_awa_rules, 10),
    "generated": (generate_rules, 60),
    "generated-linked": (lambda: generate_rules(linked=True), 60),
    "largest": (generate_rule_table, 60),
    "largest-soft": (lambda: generate_rule_table(weight=" @ 0.9"), 60),
}
"""By name: a function that returns the file's text, and the target time in seconds."""


def measure_verification(path: Path) -> tuple[float, float, dict]:
    """Returns the seconds, peak megabytes and report of one `hybrid verify` process on `path`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "hybrid", "verify", path, "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, megabytes, json.loads(output)


def main(names: list[str]) -> None:
    with TemporaryDirectory() as directory:
        for name in names or BENCHMARK_FILES:
            generate_text, target_seconds = BENCHMARK_FILES[name]
            path = Path(directory, f"{name}.rules")
            path.write_text(generate_text(), encoding="utf-8")
            seconds, megabytes, report = measure_verification(path)
            counts = Counter(check["status"] for check in report["checks"])
            effective_count = sum(soft_rule["effective"] is not None for soft_rule in report["soft_rules"])
            print(
                f"{name:17} {seconds:5.1f} s (target {target_seconds} s) {megabytes:5.0f} MB  "
                f"{dict(counts)},{effective_count} of {len(report['soft_rules'])} soft rules evaluated"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
