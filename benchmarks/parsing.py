"""Times the parsing of large rule files against ProbLog. Run as `python -m benchmarks.parsing`."""

import random
import subprocess
import sys
import time
from functools import partial

from problog.program import PrologString

from hybrid.io.paths import get_bundled_path
from hybrid.language import parse_rules


def generate_rule_texts(
    rule_count: int, *, class_count: int = 1000, trait_count: int = 500, seed: int = 0
) -> tuple[str, str]:
    """Returns the same random soft rules as a rule file and as a ProbLog program."""
    randrange = random.Random(seed).randrange
    hybrid_lines = [
        f"classes root {{ {', '.join(f'c{index}' for index in range(class_count))} }}",
        f"trait {', '.join(f't{index}' for index in range(trait_count))}",
    ]
    problog_lines = []
    for _ in range(rule_count):
        subjects = " or ".join(f"c{randrange(class_count)}" for _ in range(randrange(1, 5)))
        conditions = [f"{'not ' * randrange(2)}t{randrange(trait_count)}" for _ in range(randrange(4))]
        premise, trait, weight = (
            " and ".join([f"({subjects})", *conditions]),
            randrange(trait_count),
            randrange(51, 100),
        )
        hybrid_lines.append(f"rule {premise} -> t{trait} @ 0.{weight}")
        body = premise.replace(" or", ";").replace(" and", ",").replace("not", "\\+")
        problog_lines.append(f"0.{weight}::t{trait} :- {body}.")
    return "\n".join(hybrid_lines), "\n".join(problog_lines)


def measure_seconds(function) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main(*, compared_rule_count: int = 20_000, max_rule_count: int = 100_000) -> None:
    command = [sys.executable, "-c", "import hybrid, sys; hybrid.read_rules(sys.argv[1])"]
    run_process = partial(subprocess.run, [*command, get_bundled_path("rules", "mammals.rules")], check=True)
    print(f"mammals.rules, whole process: {min(measure_seconds(run_process) for _ in range(3)):.2f} s")
    hybrid_text, problog_text = generate_rule_texts(compared_rule_count)
    print(f"{compared_rule_count:,} rules, hybrid: {measure_seconds(lambda: parse_rules(hybrid_text)):.2f} s")
    problog_seconds = measure_seconds(lambda: list(PrologString(problog_text)))
    print(f"{compared_rule_count:,} rules, ProbLog: {problog_seconds:.2f} s")
    hybrid_text, _ = generate_rule_texts(max_rule_count)
    print(f"{max_rule_count:,} rules, hybrid: {measure_seconds(lambda: parse_rules(hybrid_text)):.2f} s")


if __name__ == "__main__":
    main()
