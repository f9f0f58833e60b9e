"""A CNN learns to classify MNIST digits from the sums of pairs alone, then adds 15-digit numbers.

    python examples/digit_sum.py [mnist.npz]

The file holds `train_images`, `train_labels`, `test_images` and `test_labels`. Without one, torchvision
downloads MNIST (LeCun, Cortes and Burges). No label of a single digit is used in training.
"""

import math
import sys
import time
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

import hybrid
from hybrid.io.paths import get_cache_directory


def generate_addition_rules(digit_count: int) -> str:
    """Return rules for a + b = s. Index 0 is the units digit; the last carry is the sum's leading digit."""
    digits = [f"{number}{index}" for number in "abs" for index in range(digit_count)]
    lines = [
        f"trait {', '.join(digits)} in {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}}",
        f"trait {', '.join(f'carry{index}' for index in range(digit_count + 1))}",
        "rule not carry0",
    ]
    for i, a, b, carry in product(range(digit_count), range(10), range(10), (0, 1)):
        carry_out, s = divmod(a + b + carry, 10)
        lines.append(
            f"rule a{i} = {a} and b{i} = {b} and {'' if carry else 'not '}carry{i}"
            f" -> s{i} = {s} and {'' if carry_out else 'not '}carry{i + 1}"
        )
    return "\n".join(lines)


class Addition:
    """Queries the addition rules with digit probabilities of shape (cases, 2 operands, digit_count, 10)."""

    def __init__(self, digit_count: int) -> None:
        self.layer = hybrid.RuleLayer(hybrid.parse_rules(generate_addition_rules(digit_count)))
        self.digit_count = digit_count
        self.powers = 10 ** torch.arange(digit_count + 1)

    def compute_sums(self, labels: Tensor) -> Tensor:
        """Return the sum of each pair of operands, given their digit `labels`."""
        return (labels * self.powers[:-1]).sum((1, 2))

    def compute_log_probability(self, digits: Tensor, sums: Tensor) -> Tensor:
        """Return the exact log probability that the operands with probabilities `digits` add up to `sums`."""
        sum_digits = sums[:, None] // self.powers % 10
        carries = digits.new_full((len(digits), self.digit_count + 1), 0.5)
        carries[:, -1] = sum_digits[:, -1]
        probabilities = torch.cat([digits.flatten(1), one_hot(sum_digits[:, :-1], 10).flatten(1), carries], 1)
        # Each uniform carry contributes 0.5.
        return self.digit_count * math.log(2) - self.layer.semantic_loss(probabilities)

    def predict_sums(self, digits: Tensor) -> Tensor:
        """Return the sum in the most probable world."""
        uniform = digits.new_full((len(digits), 11 * self.digit_count + 1), 0.5)
        world = self.layer.most_probable(torch.cat([digits.flatten(1), uniform], 1))
        sum_digits = world[:, 20 * self.digit_count : 30 * self.digit_count].unflatten(1, (-1, 10)).argmax(2)
        return (torch.cat([sum_digits, world[:, -1:].long()], 1) * self.powers).sum(1)


def build_network() -> nn.Module:
    """Return a CNN that maps a 28 × 28 image to 10 digit probabilities."""

    def make_block(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]

    layers = [
        *make_block(1, 16, 5, 2),
        *make_block(16, 32, 3, 2),
        *make_block(32, 32, 3, 1),
        *make_block(32, 64, 3, 2),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 10), nn.Softmax(1))


def predict_digits(network: nn.Module, images: Tensor) -> Tensor:
    """Return (..., 10) digit probabilities for (..., 28, 28) `images`."""
    pixels = (images.reshape(-1, 1, 28, 28) / 255).to(memory_format=torch.channels_last)
    return network(pixels).unflatten(0, images.shape[:-2])


def train_network(pairs: Tensor, sums: Tensor, epochs: int = 6, batch_size: int = 64) -> nn.Module:
    """Train a network on image `pairs`, supervised only by their `sums`."""
    network, addition = build_network().to(memory_format=torch.channels_last), Addition(digit_count=1)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    steps = epochs * math.ceil(len(pairs) / batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.2)
    padded = pad(pairs, (2, 2, 2, 2))
    for epoch in range(1, epochs + 1):
        losses = []
        for batch_indices in torch.randperm(len(pairs)).split(batch_size):
            x, y = torch.randint(5, (2,))
            digits = predict_digits(network, padded[batch_indices, ..., y : y + 28, x : x + 28])
            loss = -addition.compute_log_probability(digits, sums[batch_indices]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)
    return network.eval()


def group_operands(values: Tensor, digit_count: int) -> Tensor:
    """Reshape images or labels to (cases, 2 operands, digit_count, ...), dropping the remainder."""
    case_count = len(values) // (2 * digit_count)
    return values[: case_count * 2 * digit_count].unflatten(0, (case_count, 2, digit_count))


def load_mnist(path: str | None, split: str) -> tuple[Tensor, Tensor]:
    """Return the images and labels of `split`, from `path` or else from torchvision."""
    if path is None:
        from torchvision.datasets import MNIST

        data = MNIST(get_cache_directory("mnist"), train=split == "train", download=True)
        return data.data, data.targets
    with np.load(path) as data:
        return torch.from_numpy(data[f"{split}_images"]), torch.from_numpy(data[f"{split}_labels"]).long()


def main(path: str | None = None) -> None:
    torch.manual_seed(0)
    start_time = time.perf_counter()
    images, labels = load_mnist(path, "train")
    network = train_network(group_operands(images, 1), group_operands(labels, 1).sum((1, 2)))

    images, labels = load_mnist(path, "test")
    with torch.no_grad():
        digits = torch.cat(
            [predict_digits(network, image_batch) for image_batch in images.split(1000)]
        ).double()
    print(f"digits: {(digits.argmax(1) == labels).double().mean():.2%} correct")
    for digit_count in (1, 15):
        addition, numbers = Addition(digit_count), group_operands(digits, digit_count)
        sums = addition.compute_sums(group_operands(labels, digit_count))
        accuracy = (addition.predict_sums(numbers) == sums).double().mean()
        probability = addition.compute_log_probability(numbers, sums).exp().mean()
        print(
            f"{len(sums):,} sums of {digit_count}-digit numbers: {accuracy:.2%} correct, "
            f"mean probability {probability:.3f}"
        )
    print(f"{time.perf_counter() - start_time:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:2])
