"""What the guard on the inputs' memory adds to Dynamo's guards, for a model with many inputs. It needs no GPU.

python benchmarks/guard_overhead.py [layers]
"""

import sys
import timeit

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from torch_triton_hop.capture.guards.input_memory import guard_memory


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linears = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        self.keys, self.values = torch.nn.Buffer(torch.zeros(4)), torch.nn.Buffer(torch.zeros(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linears(x) + self.keys + self.values


def step(layers: torch.nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        x = layer(x)
    return x


def guard_microseconds(layers: torch.nn.ModuleList, with_guard: bool) -> float:
    def backend(module: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> torch.fx.GraphModule:
        sources = [node._dynamo_source for node in module.graph.find_nodes(op="placeholder")]
        if with_guard:
            guard_memory(sources, inputs, [i for i, each in enumerate(sources) if "_buffers" in each.name], ())
        return module

    torch._dynamo.reset()
    frame = {"layers": layers, "x": torch.ones(4)}
    torch.compile(step, backend=backend, fullgraph=True)(**frame)
    check = _debug_get_cache_entry_list(step)[0].guard_manager.root.check
    assert check(frame)
    return min(timeit.repeat(lambda: check(frame), number=100, repeat=200)) * 1e4


if __name__ == "__main__":
    model = torch.nn.ModuleList(Layer() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 30))
    without, with_guard = (guard_microseconds(model, each) for each in (False, True))
    inputs = len(model.state_dict()) + 1
    print(f"{inputs} inputs: Dynamo's guards take {without:.1f} µs, and this one adds {with_guard - without:.1f} µs")
