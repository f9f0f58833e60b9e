"""Times all marginals against KLay, ProbLog and a closed form, large rule files, and `hybrid reason`.

    python -m benchmarks.reasoning [road] [attributes] [scale] [stream]

Needs the `benchmarks` extra and `../shared/data`. KLay gets a minimised SDD, native (batch, variables)
tensors and each of its semirings, both eager and compiled.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial, reduce
from itertools import combinations, product
from multiprocessing import get_context
from operator import and_, or_
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from torch import Tensor

from benchmarks.published_rules import DATA_DIRECTORY, import_awa_rules, import_road_r_rules
from hybrid.language import Rules, parse_rules, read_rules
from hybrid.reasoning.layer import RuleLayer

Marginals = Callable[[Tensor], Tensor]
BUNDLED_RULES_PATH = Path(__file__).parent.parent / "rules" / "mammals.rules"
SOFT_WEIGHT = 0.9


def measure_road_r(batch_sizes: tuple[int, ...] = (1, 1024), compiled: bool = True) -> None:
    lines = (DATA_DIRECTORY / "road-r" / "requirements.cnf").read_text().splitlines()
    clauses = [
        [int(token) for token in line.split()[:-1]] for line in lines if line[:1] not in ("", "c", "p")
    ]
    rules = parse_rules(import_road_r_rules())
    layer = time_build("ROAD-R: hybrid compiles in", lambda: build_warm_layer(rules))
    circuit = time_build("ROAD-R: PySDD and KLay compile in", lambda: compile_klay_circuit(41, clauses))

    for batch_size in batch_sizes:
        variants = build_klay_variants(circuit, compiled).items()
        peers: dict[str, Marginals] = {
            name: partial(compute_klay_marginals, *variant) for name, variant in variants
        }
        peers |= {"ProbLog, compiled once": compile_problog(41, clauses)} if batch_size == 1 else {}
        compare_marginals("ROAD-R", layer, peers, torch.rand(batch_size, 41) * 0.98 + 0.01, compiled)


def measure_attributes(batch_size: int = 1024, compiled: bool = True) -> None:
    attribute_matrix = torch.tensor(
        np.loadtxt(DATA_DIRECTORY / "awa" / "predicate-matrix-binary.txt"), dtype=torch.float32
    )
    class_count, trait_count = attribute_matrix.shape
    for soft_weight in (None, SOFT_WEIGHT):
        title = f"50 × 85 {'soft' if soft_weight else 'hard'}"
        rules = parse_rules(import_awa_rules(soft=soft_weight))
        layer = time_build(f"{title}: hybrid compiles in", partial(build_warm_layer, rules))
        class_probabilities = torch.randn(batch_size, class_count).softmax(1)
        probabilities = torch.cat([class_probabilities, torch.rand(batch_size, trait_count) * 0.9 + 0.05], 1)
        circuit = time_build(
            f"{title}: PySDD and KLay compile in",
            partial(compile_klay_table, attribute_matrix, bool(soft_weight)),
        )
        variants = build_klay_variants(circuit, compiled).items()
        peers = {
            name: partial(compute_klay_table_marginals, *variant, class_count, soft_weight)
            for name, variant in variants
        }
        compare_marginals(
            title,
            layer,
            peers | {"closed form": make_closed_form(attribute_matrix, soft_weight)},
            probabilities,
            compiled,
        )


def measure_scaling(sizes: tuple[int, ...] = (125, 250, 500, 1000), trait_count: int = 300) -> None:
    for soft_weight, class_count in product((None, SOFT_WEIGHT), sizes):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            print(executor.submit(measure_table_size, class_count, trait_count, soft_weight).result())


def measure_table_size(
    class_count: int, trait_count: int, soft_weight: float | None, batch_size: int = 1024
) -> str:
    attribute_matrix = np.random.default_rng(0).random((trait_count, class_count)) < 0.4
    lines = [f"classes thing {{{', '.join(f'c{c}' for c in range(class_count))}}}"]
    for trait, value in product(range(trait_count), (True, False)):
        lines += [f"trait t{trait}"] * value
        members = " or ".join(f"c{c}" for c in np.flatnonzero(attribute_matrix[trait] == value))
        weight_suffix = f" @ {soft_weight}" if soft_weight else ""
        lines.append(f"rule {members} -> {'' if value else 'not '}t{trait}{weight_suffix}")
    start = time.perf_counter()
    rules = parse_rules("\n".join(lines))
    parse_end = time.perf_counter()
    layer = build_warm_layer(rules)
    compile_end = time.perf_counter()
    seconds = measure_median_seconds(layer, torch.rand(batch_size, len(layer.names)) * 0.9 + 0.05)
    # Not `getrusage`: a child process inherits its parent's peak.
    megabytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return (
        f"{class_count} × {trait_count} {'soft' if soft_weight else 'hard'}: "
        f"parsed in {parse_end - start:.2f} s, compiled in {compile_end - parse_end:.2f} s, "
        f"{megabytes:.0f} MB peak, {seconds / batch_size * 1e6:.2f} µs per case"
    )


def measure_streaming(
    sizes: tuple[int, ...] = (10_000, 100_000), formats: tuple[str, ...] = ("jsonl", "csv")
) -> None:
    for row_count in sizes:
        with TemporaryDirectory() as directory:
            write_scores(table_path := Path(directory, "scores.csv"), row_count)
            for output_format in formats:
                seconds, megabytes = run_command(
                    "reason", BUNDLED_RULES_PATH, "--evidence", table_path, "--format", output_format
                )
                rate = f"{row_count / seconds:,.0f} rows/s with start-up"
                print(f"hybrid reason, {row_count:,} rows to {output_format}: {rate}, {megabytes:.0f} MB")


def write_scores(table_path: Path, row_count: int) -> None:
    """Write noisy probabilities for every column of the bundled rules, biased towards valid worlds."""
    rules = read_rules(BUNDLED_RULES_PATH)
    layer, class_count = RuleLayer(rules), len(rules.taxonomy.leaves)
    worlds = layer.most_probable(torch.rand(row_count, len(layer.names)))
    logits = 6 * worlds - 3 + 1.5 * torch.randn_like(worlds)
    scores = [
        torch.arange(row_count)[:, None],
        (1.5 * logits[:, :class_count]).softmax(1),
        logits[:, class_count:].sigmoid(),
    ]
    np.savetxt(
        table_path, torch.cat(scores, 1), "%.6g", ",", header=",".join(["id", *layer.names]), comments=""
    )


def run_command(*arguments: object) -> tuple[float, float]:
    """Run a `hybrid` command; return its duration in seconds and its peak memory in megabytes."""
    start, peak_bytes = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, "-m", "hybrid", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while child.poll() is None:
        peak_bytes = max(peak_bytes, child.memory_info().rss)
        time.sleep(0.02)
    assert child.returncode == 0
    return time.perf_counter() - start, peak_bytes / 2**20


def build_warm_layer(rules: Rules) -> RuleLayer:
    """Return a layer whose tensors are already built by a warm-up call."""
    layer = RuleLayer(rules)
    layer(torch.full((len(layer.names),), 0.5))
    return layer


def make_closed_form(attribute_matrix: Tensor, soft_weight: float | None) -> Marginals:
    class_count = len(attribute_matrix)

    def compute_hard_marginals(probabilities: Tensor) -> Tensor:
        traits = probabilities[:, class_count:]
        posterior = (probabilities[:, :class_count].log() + traits.logit() @ attribute_matrix.T).softmax(1)
        return torch.cat([posterior, posterior @ attribute_matrix], 1)

    def compute_soft_marginals(probabilities: Tensor) -> Tensor:
        traits = probabilities[:, class_count:]
        present_likelihood, absent_likelihood = (
            traits * soft_weight + (1 - traits) * (1 - soft_weight),
            traits * (1 - soft_weight) + (1 - traits) * soft_weight,
        )
        posterior = (
            probabilities[:, :class_count].log()
            + (present_likelihood / absent_likelihood).log() @ attribute_matrix.T
        ).softmax(1)
        attribute_probability = posterior @ attribute_matrix
        return torch.cat(
            [
                posterior,
                traits
                * (
                    attribute_probability * soft_weight / present_likelihood
                    + (1 - attribute_probability) * (1 - soft_weight) / absent_likelihood
                ),
            ],
            1,
        )

    return compute_soft_marginals if soft_weight else compute_hard_marginals


def compile_klay_circuit(variable_count: int, clauses: list[list[int]]):
    import klay
    from pysdd.sdd import SddManager

    manager = SddManager(variable_count, auto_gc_and_minimize=True)
    formula = reduce(and_, (reduce(or_, map(manager.literal, clause)) for clause in clauses))
    formula.ref()
    manager.minimize()
    circuit = klay.Circuit()
    circuit.add_sdd(formula)
    return circuit


def compile_klay_table(attribute_matrix: Tensor, is_soft: bool):
    """Compile the table as clauses: exactly one class, and `class -> trait` or `class -> not trait`.

    Each trait of a soft table has one more variable, true where its rule is satisfied.
    """
    class_count, trait_count = attribute_matrix.shape
    clauses = [
        [*range(1, class_count + 1)],
        *([-a, -b] for a, b in combinations(range(1, class_count + 1), 2)),
    ]
    for trait, column in enumerate(attribute_matrix.T.tolist(), class_count + 1):
        for leaf, value in enumerate(column, 1):
            literal, satisfied = trait if value else -trait, trait + trait_count
            clauses += (
                [[-leaf, literal, -satisfied], [-leaf, -literal, satisfied]]
                if is_soft
                else [[-leaf, literal]]
            )
    return compile_klay_circuit(class_count + trait_count * (1 + is_soft), clauses)


def build_klay_variants(circuit, compiled: bool) -> dict[str, tuple[torch.nn.Module, str]]:
    variants = {}
    for semiring, jit in product(("real", "log"), (False, True)[: 1 + compiled]):
        name = f"KLay, {semiring} semiring{', torch.compile' * jit}"
        variants[name] = circuit.to_torch_module(semiring, compile=jit), semiring
    return variants


def compute_klay_marginals(module: torch.nn.Module, semiring: str, weights: Tensor) -> Tensor:
    """Compute marginals as p + p(1 − p) · ∂log Z/∂p, which also holds for variables that the SDD omits."""
    probabilities = weights.detach().requires_grad_()
    with torch.enable_grad():
        if semiring == "log":
            log_count = module(probabilities.log(), (-probabilities).log1p())
        else:
            log_count = module(probabilities, 1 - probabilities).log()
        (gradient,) = torch.autograd.grad(log_count.sum(), probabilities)
    probabilities = probabilities.detach()
    return probabilities + probabilities * (1 - probabilities) * gradient


def compute_klay_table_marginals(
    module: torch.nn.Module, semiring: str, class_count: int, soft_weight: float | None, probabilities: Tensor
) -> Tensor:
    satisfied = probabilities.new_full(
        (len(probabilities), probabilities.shape[1] - class_count if soft_weight else 0), soft_weight or 1
    )
    odds = probabilities[:, :class_count]
    weights = torch.cat([odds / (1 + odds), probabilities[:, class_count:], satisfied], 1)
    return compute_klay_marginals(module, semiring, weights)[:, : probabilities.shape[1]]


def compile_problog(variable_count: int, clauses: list[list[int]]) -> Marginals:
    from problog import get_evaluatable
    from problog.logic import Term
    from problog.program import PrologString

    lines = [f"0.5::x{variable}. query(x{variable})." for variable in range(1, variable_count + 1)]
    lines += [f"broken :- {', '.join(f'x{-x}' if x < 0 else f'not x{x}' for x in c)}." for c in clauses]
    formula = get_evaluatable("sdd").create_from(
        PrologString("\n".join([*lines, "evidence(broken, false)."]))
    )
    terms = [Term(f"x{variable}") for variable in range(1, variable_count + 1)]

    def compute_marginals(probabilities: Tensor) -> Tensor:
        results = formula.evaluate(weights=dict(zip(terms, probabilities[0].tolist(), strict=True)))
        return torch.tensor([[results[term] for term in terms]])

    return compute_marginals


def compare_marginals(
    title: str, layer: RuleLayer, peers: dict[str, Marginals], probabilities: Tensor, compiled: bool
) -> None:
    torch.compiler.reset()
    hybrid_variants = {"hybrid": layer} | (
        {"hybrid, torch.compile": torch.compile(layer)} if compiled else {}
    )
    expected, times = layer(probabilities.double()), {}
    print(f"{title}, batch of {len(probabilities):,}: µs per case, ratio to hybrid, maximum error")
    for name, compute_marginals in (hybrid_variants | peers).items():
        error = float((compute_marginals(probabilities) - expected).abs().max())
        times[name] = measure_median_seconds(compute_marginals, probabilities) / len(probabilities) * 1e6
        print(f"  {name:36}{times[name]:9.2f}{times[name] / times['hybrid']:9.2f}×{error:9.0e}")
        assert error < 1e-4, f"{name} differs from the float64 result by {error:.0e}"


def measure_median_seconds(
    compute_marginals: Marginals, probabilities: Tensor, min_total_seconds: float = 0.5
) -> float:
    compute_marginals(probabilities)
    times: list[float] = []
    while sum(times) < min_total_seconds or len(times) < 3:
        start = time.perf_counter()
        compute_marginals(probabilities)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def time_build(title: str, build: Callable):
    start = time.perf_counter()
    result = build()
    print(f"{title} {time.perf_counter() - start:.2f} s")
    return result


if __name__ == "__main__":
    torch.manual_seed(0)
    benchmarks = {
        "road": measure_road_r,
        "attributes": measure_attributes,
        "scale": measure_scaling,
        "stream": measure_streaming,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
