"""A seeded run of common/fuzz/: each program must equal eager or be refused."""

import collections
import dataclasses
import random

import pytest
from fuzz import programs, running

from torch_triton_hop.description.launch import Description

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]


@pytest.mark.long
def test_compiled_equals_eager(long_fuzz, part, functional_backend, device):
    count = ({"aot_eager": 80, "inductor": 20} if long_fuzz else {"aot_eager": 20, "inductor": 3})[functional_backend]
    first = 1000 * part + (500 if functional_backend == "inductor" else 0)
    kinds = collections.Counter()
    for seed in range(first, first + count):
        outcome = running.hunt_one(seed, functional_backend, device, shrink_steps=30)
        assert outcome.kind not in running.FAILURES, f"seed {seed}: {outcome.detail}\n{outcome.source}"
        kinds[outcome.kind] += 1
    assert kinds["ok"] > count / 2, kinds


def test_every_feature_is_generated():
    text = "".join(programs.generate(random.Random(seed)).source() for seed in range(300))
    calls = "cond while_loop scan map_sum checkpoint graph_break host_table launch_table index_put_".split()  # noqa: SIM905
    others = ["nested_compile_region", "LaunchKeepingTally", "backwards=2", "memory_budget=0.5", "strict export"]
    assert [each for each in (*(f"{name}(" for name in calls), *others, *programs.LAYOUTS) if each not in text] == []


def test_hunt_catches_and_shrinks_writes_that_the_graph_does_not_know_of(monkeypatch, device):
    parse = Description.from_text

    def hunt(seed, **options):
        return running.hunt_one(seed, "aot_eager", device, features=(), **options)

    with monkeypatch.context() as patch:
        patch.setattr(Description, "from_text", lambda text: dataclasses.replace(parse(text), writes=()))
        seed, found = next((seed, found) for seed in range(20) if (found := hunt(seed)).kind == "wrong")
        shrunk = hunt(seed, shrink_steps=10)
    assert shrunk.kind == "wrong" and len(shrunk.source) < len(found.source)
    assert running.judge(shrunk.source, "aot_eager", device).kind == "ok"
