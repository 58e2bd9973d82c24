"""DDP, FSDP2, DTensor and collectives with Inductor: two gloo ranks on the CPU, against plain PyTorch in one process.

One pair of processes runs all of rank_program.py, with one cache folder that starts empty.
"""

import concurrent.futures
import os

import filelock
import pytest
import rank_models as models
import torch
from support import ROOT, run_python

pytestmark = [pytest.mark.long, pytest.mark.once]

RANKS, STEPS = 2, 3
STACK_LAUNCHES = 15  # 8 for each layer, forward and backward, but nothing needs the gradient of the input


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With the ranks' results. Of several pytest workers, the first starts the ranks and the others wait."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "ranks"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            with concurrent.futures.ThreadPoolExecutor() as threads:
                list(threads.map(run_rank, range(RANKS), [folder] * RANKS))
    return folder


def run_rank(rank, folder):
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    program = ROOT / "test/common/rank_program.py"
    run_python(program, str(rank), folder, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", **caches, **threads)


def results(folder, scenario, launches):
    """Of each rank. Each step must have made that many launches, and none outside of a graph."""
    seen = [torch.load(folder / f"{scenario}.{rank}") for rank in range(RANKS)]
    for each in seen:
        assert "error" not in each, each["error"]
        assert each["tally"] == {"captured": launches * STEPS}
    return seen


def assert_trained_like(seen, expected):
    outputs = [torch.cat(step) for step in zip(*(each["outputs"] for each in seen), strict=True)]
    torch.testing.assert_close(outputs, expected["outputs"])
    for each in seen:
        torch.testing.assert_close(each["gradients"], expected["gradients"])
        torch.testing.assert_close(each["parameters"], expected["parameters"])


@pytest.mark.parametrize(
    ("model", "further_launches", "parts"), [(models.Straddling, 3, 4), (models.Viewing, 2, 1), (models.Tabled, 1, 1)]
)
def test_ddp(folder, model, further_launches, parts):
    seen = results(folder, f"ddp_{model.__name__.lower()}", STACK_LAUNCHES + further_launches)
    assert_trained_like(seen, models.train(model(plain=True), models.batches()))
    assert [each["graphs"] for each in seen] == [parts] * RANKS


@pytest.mark.parametrize("compiled", ["per_layer", "whole"])
def test_fsdp(folder, compiled):
    seen = results(folder, f"fsdp_{compiled}", STACK_LAUNCHES)
    assert_trained_like(seen, models.train(models.Stack(plain=True), models.batches()))
    assert all(each["addresses"] > 2 for each in seen), "the two weights were gathered at the same addresses each time"
    assert all(each["graphs"] == 2 for each in seen)  # one for each layer, whatever the addresses


@pytest.mark.parametrize(
    ("scenario", "rows", "features", "launches"),
    [
        ("rows", 8, 16, 4),
        ("columns", 8, 16, 4),
        ("uneven_rows", 7, 16, 2),
        ("uneven_columns", 8, 5, 2),
        ("empty_shard", 1, 16, 2),
    ],
)
def test_dtensor(folder, scenario, rows, features, launches):
    expected = models.train(models.Projection(features), models.batches(rows))
    for each in results(folder, scenario, launches):
        assert_trained_like([each], expected)


def test_launches_read_and_write_around_a_collective(folder):
    gain, leak = torch.arange(models.WIDTH) - 4.0, torch.nn.LeakyReLU(0.5)
    for rank, seen in enumerate(results(folder, "collectives", 4)):
        for x, outputs in zip(models.batches(), seen["outputs"], strict=True):
            shards = (x * gain).chunk(RANKS)
            torch.testing.assert_close(outputs, (leak(shards[rank]), sum(shards) * gain, leak(sum(shards))))
