"""One of the two ranks of test_ranks.py: `rank_program.py RANK FOLDER` saves what each scenario sees."""

import collections
import datetime
import functools
import sys
import traceback
from pathlib import Path

import rank_models as models
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from rank_models import WIDTH, batches, train
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.nn.parallel import DistributedDataParallel

import torch_triton_hop as tth
from torch_triton_hop.utils.patching import replace, wrap

RANKS = 2
tally = collections.Counter()


@functools.cache
def mesh():
    return init_device_mesh("cpu", (RANKS,))


def own_rows(inputs):
    return [x.chunk(RANKS)[dist.get_rank()].clone() for x in inputs]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def ddp(model_type):
    """With buckets so small that Dynamo splits the graph at each parameter."""
    model = DistributedDataParallel(model_type(), bucket_cap_mb=1e-5)
    with replace(dist, "_DEFAULT_FIRST_BUCKET_BYTES", model.bucket_bytes_cap):
        return train(torch.compile(model), own_rows(batches()))


def fsdp(per_layer):
    model, addresses, blockers = models.Stack(), set(), []

    def moving_parameters(inputs):
        for x in inputs:
            yield x
            blockers.extend(torch.empty(WIDTH, WIDTH) for _ in range(64))  # they take the memory that was freed

    def noting_weights(original_interpret):
        def interpret(kernel, grid, call):
            if kernel is models.matmul_kernel and call.args[4]:
                addresses.add(call.args[1].base.data_ptr())
            original_interpret(kernel, grid, call)

        return interpret

    for layer in (model.first, model.second):
        if per_layer:
            layer.compile(fullgraph=True)
        fully_shard(layer, mesh=mesh(), reshard_after_forward=True)
    fully_shard(model, mesh=mesh())
    with wrap("torch_triton_hop.runtime.triton_launch:interpret", noting_weights):
        seen = train(model if per_layer else torch.compile(model), moving_parameters(own_rows(batches())), whole)
    return {**seen, "addresses": len(addresses)}


class Sharded(torch.nn.Module):
    """A `models.Projection` of DTensors. The ranks share out the rows (`dim` 0) or the columns (1) of its output."""

    def __init__(self, dim, features):
        super().__init__()
        self.dim = dim
        self.placements = [[Shard(0)] if dim == each else [Replicate()] for each in range(2)]  # of input and weight
        self.grad_placements = [[Shard(0)] if dim == each else [Partial()] for each in range(2)]
        weight = models.Projection(features).weight.detach()
        self.weight = torch.nn.Parameter(distribute_tensor(weight, mesh(), self.placements[1]))


class Mapped(Sharded):
    def forward(self, x):
        function = local_map(models.LeakyLinear.apply, [Shard(self.dim)], self.placements, self.grad_placements)
        return function(x, self.weight)


class Uneven(Sharded):
    """`local_map` takes all shards of its result to be as large as the local one, so this gives the shape itself."""

    def forward(self, x):
        left, right = x.to_local(grad_placements=self.grad_placements[0]), self.weight
        out = models.Leak.apply(left @ right.to_local(grad_placements=self.grad_placements[1]).T)
        shape = x.shape[0], self.weight.shape[0]
        return DTensor.from_local(out, x.device_mesh, [Shard(self.dim)], shape=shape, stride=(shape[1], 1))


def sharded(model_type, dim, rows, features):
    model = model_type(dim, features)
    inputs = [distribute_tensor(x, mesh(), model.placements[0]) for x in batches(rows)]
    compiled = torch.compile(model, fullgraph=True)
    return train(compiled, inputs, whole)


def around_collectives():
    def fn(x, gain):
        scaled = models.scale(x, gain)
        total = collectives.all_reduce(scaled, "sum", dist.group.WORLD)
        models.leak_(scaled, scaled)  # the collective must not see this
        before = models.scale(total, gain)
        return scaled, before, models.leak_(total, total)

    compiled = torch.compile(fn, fullgraph=True)
    return {"outputs": [compiled(x, torch.arange(WIDTH) - 4.0) for x in own_rows(batches())]}


SCENARIOS = {
    "ddp_straddling": lambda: ddp(models.Straddling),
    "ddp_viewing": lambda: ddp(models.Viewing),
    "ddp_tabled": lambda: ddp(models.Tabled),
    "fsdp_per_layer": lambda: fsdp(per_layer=True),
    "fsdp_whole": lambda: fsdp(per_layer=False),
    "rows": lambda: sharded(Mapped, 0, 8, WIDTH),
    "columns": lambda: sharded(Mapped, 1, 8, WIDTH),
    "uneven_rows": lambda: sharded(Uneven, 0, 7, WIDTH),
    "uneven_columns": lambda: sharded(Uneven, 1, 8, 5),
    "empty_shard": lambda: sharded(Uneven, 0, 1, WIDTH),
    "collectives": around_collectives,
}


def counting(name):
    def wrapper(original):
        @functools.wraps(original)
        def counted(*args, **kwargs):
            tally[name] += 1
            return original(*args, **kwargs)

        return counted

    return wrapper


def run(scenario):
    torch._dynamo.reset()
    tally.clear()
    counters.clear()
    dist.barrier()  # so that both ranks want the same cache entries at the same time
    try:
        return {**SCENARIOS[scenario](), "tally": dict(tally), "graphs": counters["aot_autograd"]["total"]}
    except Exception:
        return {"error": traceback.format_exc()}


def main(rank, folder):
    store = dist.FileStore(f"{folder}/store", RANKS)
    patience = datetime.timedelta(minutes=3)  # a rank that has failed leaves the other waiting
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=RANKS, timeout=patience)
    tth.install()
    wrap("torch_triton_hop.runtime.no_gpu:interpret", counting("uncaptured"))
    wrap("torch_triton_hop.runtime.triton_launch:interpret", counting("captured"))
    for scenario in SCENARIOS:
        torch.save(run(scenario), Path(folder) / f"{scenario}.{rank}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
