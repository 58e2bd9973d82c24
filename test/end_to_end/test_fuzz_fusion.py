"""A seeded run of common/fusion_pairs/: each pair of a kernel and ops must have the same bits fused and unfused."""

import pytest
import torch
from fusion_pairs import programs, running
from fusion_pairs.pool import KERNELS

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]


def judge(seeds, device):
    batches = ([programs.generate(seed, device) for seed in batch] for batch in programs.batches(seeds, len(KERNELS)))
    return [outcome for pairs in batches for outcome in running.judge_pairs(pairs, device)]


@pytest.mark.long
def test_fused_equals_unfused(long_fuzz, part, device):
    count = len(KERNELS) * (10 if long_fuzz else 1)
    outcomes = judge(range(part * count, (part + 1) * count), device)
    for each in outcomes:
        assert each.kind in ("fused", "unfused"), f"seed {each.seed}: {each.kind}: {each.detail}\n{each.source}"


def test_every_feature_is_generated():
    text = programs.source_of(programs.generate(seed, "cuda") for seed in range(10 * len(KERNELS)))
    operands = ["make(()", "make((N,)", "make((M, 1)", "'transposed'", "'sliced'", "requires_grad", "(7, 48)"]
    uses = [".t()", ".view(-1)", ".sum(", ".copy_(", "new_zeros", "new_full", "!= 1, ", "float8_e5m2", "F.gelu"]
    assert [each for each in (*operands, *uses) if each not in text] == []


def test_only_nans_may_differ_in_their_bits():
    values = torch.tensor([float("nan"), 0.0])
    assert running.difference(torch.tensor([-float("nan"), 0.0]), values) is None
    assert "1 of 2 elements differ; [1] is -0.0" in running.difference(-values, values)
