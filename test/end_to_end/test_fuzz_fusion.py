"""A seeded run of common/fusion_pairs/: each pair of a kernel and ops must have the same bits fused and unfused."""

import pytest
import torch
from fusion_pairs import programs, running
from fusion_pairs.pool import KERNELS

from torch_triton_hop.runtime.fusion import kernels, virtual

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
    assert sum(each.kind == "fused" for each in outcomes) > count / 3, [each.detail for each in outcomes]


def test_every_feature_is_generated():
    text = programs.source_of(programs.generate(seed, "cuda") for seed in range(10 * len(KERNELS)))
    operands = ["make(()", "make((N,)", "make((M, 1)", "'transposed'", "'sliced'", "requires_grad", "(7, 48)"]
    uses = [".t()", ".view(-1)", ".sum(", ".copy_(", "new_zeros", "new_full", "!= 1, ", "float8_e5m2", "F.gelu"]
    assert [each for each in (*operands, *uses) if each not in text] == []


def test_only_nans_may_differ_in_their_bits():
    values = torch.tensor([float("nan"), 0.0])
    assert running.difference(torch.tensor([-float("nan"), 0.0]), values) is None
    assert "1 of 2 elements differ; [1] is -0.0" in running.difference(-values, values)


def skip_rounding(patch):
    rounded, stores = virtual._rounded, kernels._stores

    def stores_as_before(rule, code):
        return (line.replace("raw.dtype", f"tl.{rule.dtype}") for line in stores(rule, code))

    patch.setattr(kernels, "_stores", stores_as_before)
    patch.setattr(virtual, "_rounded", lambda semantic, value, _, shape: rounded(semantic, value, value.dtype, shape))


def apply_prologues_to_padding(patch):
    define = kernels.define

    def without_padding(parameters, lines, *rest):
        return define(
            parameters, ["    pass" if line.startswith("    value = tl.where") else line for line in lines], *rest
        )

    patch.setattr(kernels, "define", without_padding)


def skip_the_fill(patch):
    fused_launches = kernels.fused_launches
    patch.setattr(kernels, "fused_launches", lambda *args: fused_launches(*args)[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "names"),
    [
        (skip_rounding, ["multiply_add", "row_scan"]),
        (apply_prologues_to_padding, ["row_total", "row_softmax"]),
        (skip_the_fill, ["skips_columns", "returns_early"]),
    ],
)
def test_a_planted_fault_is_caught(plant, names, monkeypatch):
    """On the CPU, where no binary with the fault is left in Triton's cache."""
    seeds = [seed for seed in range(1000 * len(KERNELS), 1008 * len(KERNELS)) if programs.kernel_of(seed).name in names]

    def wrong_among(seeds):
        try:
            return running.compare(programs.source_of(programs.generate(seed, "cpu") for seed in seeds), "cpu")[
                0
            ].keys()
        finally:
            kernels._wrapper.cache_clear()

    with monkeypatch.context() as patch:
        plant(patch)
        caught = wrong_among(seeds)
    assert caught and not wrong_among(caught)
