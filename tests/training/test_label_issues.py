import pytest
import torch
from torch.nn.functional import one_hot

from hybrid.training.heads import TrainingSet
from hybrid.training.label_issues import find_label_issues


@pytest.mark.parametrize(("burst_size", "expected"), [(1, 1), (12, -1)])
def test_single_image_is_suspect_but_a_consistently_labelled_burst_is_not(burst_size, expected):
    torch.manual_seed(0)
    labels = torch.cat([torch.arange(80) % 2, torch.zeros(burst_size, dtype=torch.long)])
    # The burst is labelled 0, and lies at the centre of class 1.
    axes = torch.eye(16, dtype=torch.float64)
    means = torch.cat([8 * axes[labels[:80]], 40 * axes[1].expand(burst_size, -1)])
    features, allowed = means + torch.randn_like(means), one_hot(labels).bool()
    groups = torch.arange(len(labels)).clamp(max=80)
    suggested = find_label_issues(TrainingSet(features, labels, groups, allowed, allowed[:, :0], []))
    assert suggested.tolist() == [-1] * 80 + [expected] * burst_size
