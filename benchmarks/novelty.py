"""OOD samples that the bundled model accepts, compared with pytorch-ood's detectors on the same features.

python -m benchmarks.novelty [--pictures docs/images]
"""

import argparse
import csv
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from pytorch_ood import detector
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.supervision.engine import DecisionEngine

IMAGE_DIRECTORY = DATA_DIRECTORY / "photos"


@dataclass
class ImageSet:
    items: list
    kinds: np.ndarray

    @classmethod
    def from_directories(cls, model, *directories):
        items = list(
            model.extract_features([IMAGE_DIRECTORY / directory for directory in directories], cache=True)
        )
        return cls(items, np.array([Path(item.name).parent.name for item in items]))

    @property
    def features(self):
        return torch.from_numpy(np.stack([item.features for item in self.items]))


def read_lineages():
    with (IMAGE_DIRECTORY / "lineage.csv").open(encoding="utf-8") as file:
        return {row["kind"]: [*row["lineage"].split("/")[1:], row["kind"]] for row in csv.DictReader(file)}


def count_outcomes(verdicts, kinds, known):
    """Counts correct and wrong known images, and OOD samples given a leaf, a true group or a false group."""
    lineage = read_lineages()
    status = np.array([verdict.status for verdict in verdicts])
    true = np.array(
        [each.answer in lineage.get(kind, ()) for each, kind in zip(verdicts, kinds, strict=True)]
    )
    is_leaf, true_groups = status == "known", status == "partial"
    masks = (is_leaf & true & known, is_leaf & ~true & known, is_leaf & ~known, true_groups & true & ~known)
    return [int(mask.sum()) for mask in (*masks, true_groups & ~true & ~known)]


def compute_peer_scores(train_set, test_set):
    """Each detector under each setting: its name, its outlier scores and the classes that it names."""
    classes, labels = np.unique(train_set.kinds, return_inverse=True)
    labels = torch.from_numpy(labels)
    for scale, decays in ((torch.clone, (0.001, 0.01, 1)), (normalize, (1, 10, 100))):
        features, queries = scale(train_set.features), scale(test_set.features)
        for decay in decays:
            head = LogisticRegression(alpha=1 / decay, max_iter=500).fit(features, labels)
            logits = torch.tensor(head.decision_function(queries), dtype=torch.float32)
            predicted = classes[logits.argmax(1)]
            yield "MaxLogit", detector.MaxLogit(None).predict_logits(logits), predicted
            for temperature in (1, 10):
                yield "MSP", detector.MaxSoftmax(None, temperature).predict_logits(logits), predicted
            for temperature in (0.5, 1):
                yield "energy", detector.EnergyBased(None, temperature).predict_logits(logits), predicted
        weight, bias = (torch.tensor(part, dtype=torch.float32) for part in (head.coef_, head.intercept_))
        on_features = [
            ("Mahalanobis", detector.Mahalanobis),
            ("relative Mahalanobis", detector.RMD),
            *(("KNN", partial(detector.KNN, k=k)) for k in (1, 5, 25)),
            *(("ViM", partial(detector.ViM, d=d, w=weight, b=bias)) for d in (64, 256, 512)),
        ]
        for name, build in on_features:
            yield name, build(None).fit_features(features, labels).predict_features(queries), predicted


def compute_peer_curves(train_set, test_set, known, right):
    """Returns each detector's fewest accepted OOD samples for each count of correct known images."""
    curves = {}
    for name, scores, predicted in compute_peer_scores(train_set, test_set):
        order = np.argsort(np.asarray(scores), kind="stable")
        curve = np.cumsum(~known[order])[(predicted == test_set.kinds)[order]]
        if len(curve) >= right and (name not in curves or curve[right - 1] < curves[name][right - 1]):
            curves[name] = curve
    return curves


def generate_ablations(model, result):
    """Yields the engine, evidence and signals with each stage added in turn."""
    evidence, signals, thresholds = result.evidence, result.network_signals, model.thresholds
    taxonomy = model.rules.taxonomy
    bare = replace(model.rules, rules=(), priors=(), guards=(), claims=())
    without_traits = replace(evidence, log_trait=np.zeros_like(evidence.log_trait))
    others = [leaf in taxonomy.other_leaves for leaf in taxonomy.leaves]
    yield (
        "the class head alone",
        DecisionEngine(bare),
        replace(without_traits, log_class=np.where(others, -np.inf, without_traits.log_class)),
        None,
    )
    yield "+ regions and other_ leaves", DecisionEngine(bare, thresholds), without_traits, signals
    yield (
        "+ traits, through the rules",
        DecisionEngine(replace(bare, rules=model.rules.rules), thresholds),
        evidence,
        signals,
    )
    uniform = replace(thresholds, class_confidences={})
    yield "all, less the class thresholds", DecisionEngine(model.rules, uniform), evidence, signals
    yield "+ priors and the guard (all)", model.classifier.engine, evidence, signals


def draw_curves(curves, ours, default, images, path):
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(100 * np.arange(1, len(curve) + 1) / images, curve, linewidth=1, label=name)
    axes.plot(100 * ours[:, 0] / images, ours[:, 2], color="black", linewidth=2, label="hybrid")
    axes.plot(100 * default[0] / images, default[2], "ko", label="hybrid, default settings")
    axes.set(xlim=(90, 98), ylim=(0, 200), xlabel="known images named right (%)")
    axes.set_ylabel("strangers given a species name")
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def draw_regions(model, test_set, verdicts, path, classes=("bison", "alpaca", "seal")):
    """Each class's images, and the strangers nearest to it, by two inputs of the OOD score."""
    outputs = model.classifier.heads.compute_outputs(test_set.features.double())
    names = model.learned.label_schema.classes
    is_leaf = np.array([verdict.status == "known" for verdict in verdicts])
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(classes), sharex=True, sharey=True), classes, strict=True):
        column = names.index(name)
        projection, distance = (
            outputs.normalized_projection[:, column].numpy(),
            outputs.log_distance[:, column].exp().numpy(),
        )
        is_ood = ~np.isin(test_set.kinds, names) & (outputs.logit.argmax(1).numpy() == column)
        for images, colour, label in ((test_set.kinds == name, "C0", name), (is_ood, "C1", "strangers")):
            for mask, fill, outcome in (
                (images & is_leaf, colour, "named"),
                (images & ~is_leaf, "none", "not named"),
            ):
                style = {"s": 14, "facecolors": fill, "edgecolors": colour, "linewidths": 0.7}
                axes.scatter(projection[mask], distance[mask], label=f"{label}, {outcome}", **style)
        axes.set(title=name, xlabel="normalized projection")
        axes.legend(frameon=False, fontsize=7, loc="lower left")
    figure.supylabel("Mahalanobis distance", fontsize=10)
    figure.savefig(path, dpi=110)


def main(plot_directory):
    model = hybrid.load()
    train_set, test_set = (
        ImageSet.from_directories(model, "known/fit"),
        ImageSet.from_directories(model, "known/test", "strangers/test"),
    )
    known, names, lineage = (
        np.isin(test_set.kinds, train_set.kinds),
        [s.name for s in test_set.items],
        read_lineages(),
    )
    verdicts = model.predict_from_features(test_set.items)
    right, wrong, accepted, true_groups, false_groups = default = count_outcomes(
        verdicts, test_set.kinds, known
    )
    grouped = sum(len(lineage.get(kind, ())) > 1 for kind in test_set.kinds[~known])
    objects = [verdict.status == "unknown" for verdict in verdicts if "object" in Path(verdict.input).parts]
    print(f"known images: {right} of {known.sum()} named right ({right / known.sum():.1%}), {wrong} wrong")
    print(
        f"strangers: {accepted} of {(~known).sum()} named; objects: {sum(objects)} of {len(objects)} unknown"
    )
    print(
        f"groups: {true_groups} of {grouped} in a true group; "
        f"{true_groups / (true_groups + false_groups):.1%} of group answers true\n"
    )

    curves = compute_peer_curves(train_set, test_set, known, right)
    for name, curve in sorted(curves.items(), key=lambda peer: peer[1][right - 1]):
        print(f"{name:30}{curve[right - 1]:5} strangers named")

    print(f"\n{'':30}  right  wrong  strangers named  true group  false group")
    result = model.classifier.run_heads(test_set.items, {})
    for stage, engine, evidence, signals in generate_ablations(model, result):
        counts = count_outcomes(
            engine.compute_verdicts(evidence, names, False, signals), test_set.kinds, known
        )
        print("{:30}{:7}{:7}{:17}{:12}{:13}".format(stage, *counts))

    if plot_directory:
        engines = (
            DecisionEngine(model.rules, replace(model.thresholds, novelty=threshold))
            for threshold in np.linspace(0.9, 1, 21)
        )
        swept = (
            engine.compute_verdicts(result.evidence, names, False, result.network_signals)
            for engine in engines
        )
        ours = np.array([count_outcomes(each, test_set.kinds, known) for each in swept])
        draw_curves(curves, ours, default, known.sum(), plot_directory / "strangers.png")
        draw_regions(model, test_set, verdicts, plot_directory / "regions.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="a directory to draw the curves and regions in")
    main(parser.parse_args().pictures)
