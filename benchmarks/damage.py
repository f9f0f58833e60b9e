"""Measures errors and abstentions on corrupted images, and on adversarially perturbed ones.

python -m benchmarks.damage [--folder known/test] [--every 4] [--attacked 60]
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageEnhance
from torch.nn.functional import cross_entropy

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.io.discovery import find_images
from hybrid.training.corruption import add_noise, apply_blur, apply_jpeg_compression

SIZE = 224


def reduce_brightness(image, brightness):
    return ImageEnhance.Brightness(image).enhance(brightness)


def reduce_saturation(image, colour):
    return ImageEnhance.Color(image).enhance(colour)


def apply_occlusion(image, fraction):
    side, covered = round(SIZE * fraction**0.5), image.copy()
    corner = (SIZE - side) // 2
    covered.paste((128, 128, 128), (corner, corner, corner + side, corner + side))
    return covered


SEVERITIES = {
    apply_blur: (2, 4, 8),
    add_noise: (20, 45, 90),
    reduce_brightness: (0.3, 0.1, 0.03),
    reduce_saturation: (0.5, 0.2, 0),
    apply_jpeg_compression: (20, 8, 3),
    apply_occlusion: (0.1, 0.25, 0.5),
}


def print_outcomes(title, model, images, labels):
    """Prints our outcomes, and the errors of the same class head with no supervisor."""
    items = list(model.extract_features(images))
    verdicts, lineage = model.predict_from_features(items), model.rules.taxonomy.lineage
    features = torch.from_numpy(np.stack([item.features for item in items]))
    bare = np.array(model.learned.label_schema.classes)[compute_class_logits(model, features).argmax(1)]
    pairs = list(zip(verdicts, labels, strict=True))
    right = np.mean([verdict.answer == label for verdict, label in pairs])
    wrong = np.mean([verdict.answer not in (None, *lineage[label]) for verdict, label in pairs])
    print(f"{title:16}{right:12.1%}{wrong:8.1%}{np.mean(bare != labels):20.1%}", flush=True)


def compute_class_logits(model, features):
    return model.classifier.heads.compute_outputs(features.double()).logit


def perturb_image(model, network, image, label, steps, budget=2):
    """Maximizes the class head's loss within `budget` grey levels: FGSM in one step, PGD in several."""
    spec, clean = model.learned.backbone, torch.from_numpy(np.array(image)).float()
    target, pixels = torch.tensor([model.learned.label_schema.classes.index(label)]), clean.clone()
    for _ in range(steps):
        scaled = (pixels.requires_grad_() / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)
        loss = cross_entropy(compute_class_logits(model, network(scaled.permute(2, 0, 1)[None])), target)
        step = torch.autograd.grad(loss, pixels)[0].sign() * budget * min(1, 2.5 / steps)
        pixels = (pixels.detach() + step).clamp(clean - budget, clean + budget).clamp(0, 255)
    return pixels.round().byte().numpy()


def main(directory, every, attacked):
    model = hybrid.load()
    paths = list(find_images(DATA_DIRECTORY / "photos" / directory))[::every]
    images = [Image.open(path).convert("RGB").resize((SIZE, SIZE)) for path in paths]
    labels = np.array([Path(path).parent.name for path in paths])
    print(f"{len(images):5} images     named right   wrong   bare network wrong")
    print_outcomes("clean", model, images, labels)
    for corruption, severities in SEVERITIES.items():
        for severity in severities:
            print_outcomes(
                f"{corruption.__name__} {severity}", model, (corruption(p, severity) for p in images), labels
            )

    if attacked:
        network = timm.create_model(f"hf_hub:{model.learned.backbone.name}", pretrained=True, num_classes=0)
        network.eval().requires_grad_(False)
        chosen = np.linspace(0, len(images) - 1, attacked).astype(int)
        print(f"{attacked:5} photos")
        for title, steps in (("FGSM", 1), ("PGD", 10)):
            print_outcomes(
                title,
                model,
                [perturb_image(model, network, images[i], labels[i], steps) for i in chosen],
                labels[chosen],
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", dest="directory", default="known/test")
    parser.add_argument("--every", type=int, default=4, help="take every n-th photo")
    parser.add_argument("--attacked", type=int, default=60, help="how many images to perturb")
    main(**vars(parser.parse_args()))
