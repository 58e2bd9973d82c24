"""Compiles the MLP, shows what was captured, and checks and times it."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from ..compat import private
from ..description.launch import Description
from ..ops.graph_utils import launches_in
from ..ops.hop import mutation
from ..plugin import install
from ..testing import stable_text
from .mlp import MLP, plain_mlp

TOLERANCE = 5e-3  # a few roundings to float16
RESULTS = ("output", "input gradient", "up gradient", "down gradient")

Step = Callable[[], Sequence[torch.Tensor]]


def run_demo(verbose: bool) -> bool:
    """Returns whether the compiled model matches plain PyTorch."""
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    batch, width, hidden = (512, 512, 2048) if on_gpu else (200, 128, 320)
    workers = torch.cuda.get_device_properties(0).multi_processor_count if on_gpu else 4
    place = torch.cuda.get_device_name() if on_gpu else "the CPU, in Triton's interpreter"
    print(f"torch {torch.__version__} and Triton {triton.__version__} on {place}")
    print(f"An MLP of {width} -> {hidden} -> {width} in float16, on a batch of {batch}")

    model = MLP(width, hidden, workers).to(device, torch.float16)
    x, grad = torch.randn(2, batch, width).to(device, torch.float16).unbind()
    leaves = x.clone().requires_grad_(), model.up, model.down
    exact = [each.detach().float().requires_grad_() for each in leaves]
    expected = _forward_and_backward(plain_mlp(*exact), exact, grad.float())

    def step_of(forward: Callable[..., torch.Tensor]) -> Step:
        return lambda: _forward_and_backward(forward(leaves[0]), leaves, grad)

    with install():
        compiled = step_of(torch.compile(model, backend=functools.partial(_show_and_compile, verbose), fullgraph=True))
        errors = _errors(compiled(), expected)
        print(f"Largest relative error against plain PyTorch in float32: {max(errors):.1e} (limit {TOLERANCE})")
        if verbose:
            for name, error in zip(RESULTS, errors, strict=True):
                print(f"  {name:16}{error:.1e}")
        ours = _measure(compiled, expected) if on_gpu else None
    if ours:
        print("Time for one forward and backward pass")
        print(f"  {'eager Triton':24}{_measure(step_of(model), expected)}")
        print(f"  {'stock torch.compile':24}{_measure_stock(step_of(torch.compile(model, fullgraph=True)), expected)}")
        print(f"  {'torch_triton_hop':24}{ours}")
    correct = all(error <= TOLERANCE for error in errors)
    print("OK" if correct else "FAILED: the compiled model does not match plain PyTorch")
    return correct


def _forward_and_backward(output: torch.Tensor, leaves: Sequence[torch.Tensor], grad: torch.Tensor) -> list[Any]:
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def _errors(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> list[float]:
    return [((got - want).abs().max() / want.abs().max()).item() for got, want in zip(results, expected, strict=True)]


def _show_and_compile(verbose: bool, module: torch.fx.GraphModule, inputs: Any) -> Any:
    count = len(launches_in(module))
    print(f"Captured {count} launches of persistent_matmul, forward and backward, with no graph break")
    if verbose:
        _show_graph(module)
    else:
        print("To see the captured graph, add --verbose")
    return private.lookup_backend("inductor")(module, inputs)


def _show_graph(module: torch.fx.GraphModule) -> None:
    print(f"\nThe captured graph\n\n{stable_text(module)}\nWhat each launch writes")
    for graph_name, graph_module in module.named_modules():
        for node in graph_module.graph.find_nodes(op="call_function", target=mutation):
            description = Description.from_text(node.args[0])
            written = ", ".join(f"`{name}`, which is {node.kwargs['arguments'][name]}" for name in description.writes)
            print(f"  {graph_name or 'forward'}: {description.kernel.short_name} writes {written}")
    print()


def _measure_stock(step: Step, expected: Sequence[torch.Tensor]) -> str:
    try:
        return _measure(step, expected)
    except Exception as error:  # what stock cannot compile is a result too
        return f"failed with {type(error).__name__}"


def _measure(step: Step, expected: Sequence[torch.Tensor], rounds: int = 21, steps: int = 50) -> str:
    correct = all(error <= TOLERANCE for error in _errors(step(), expected))
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps)
    return f"{statistics.median(times) * 1e6:6.0f} us{'' if correct else '  (wrong result)'}"
