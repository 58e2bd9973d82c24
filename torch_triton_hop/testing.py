"""Helpers for tests of code that launches Triton kernels."""

import dataclasses
import re
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from .plugin import capturing
from .utils.own_frame import own_frame
from .utils.patching import wrap

__all__ = ["captured_graphs"]


@dataclasses.dataclass(frozen=True)
class CapturedGraphs:
    dynamo: str
    functional: str
    backward: str = ""  # empty if no result requires a gradient


def captured_graphs(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CapturedGraphs:
    """Compile `fn` whole, call it once, and return Dynamo's graph and the functionalized forward and backward as text.

    The text leaves out what varies between runs: source locations, and each kernel's module and hash.
    Mark dimensions with `torch._dynamo.mark_dynamic` to see symbolic sizes.
    """
    # Here, so that importing this module does not import Dynamo.
    from .compat.private import aot_autograd, make_boxed_func

    dynamo: list[str] = []
    functional: list[str] = []
    backward: list[str] = []

    def recording(texts: list[str]) -> Callable[..., Any]:
        def compiler(module: torch.fx.GraphModule, inputs: Any) -> Any:
            texts.append(stable_text(module))
            return make_boxed_func(module.forward)

        return compiler

    def recording_dynamo(original: Callable[..., Any]) -> Callable[..., Any]:
        def call_user_compiler(output: Any, module: torch.fx.GraphModule, inputs: Any) -> Any:
            dynamo.append(stable_text(module))
            return original(output, module, inputs)

        return call_user_compiler

    backend = aot_autograd(fw_compiler=recording(functional), bw_compiler=recording(backward))
    with (
        capturing(),
        wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", recording_dynamo),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # so that no backward has to run
    ):
        torch.compile(own_frame(fn), backend=backend, fullgraph=True)(*args, **kwargs)
    return CapturedGraphs("\n".join(dynamo), "\n".join(functional), "\n".join(backward))


def stable_text(module: torch.fx.GraphModule) -> str:
    """The code of a graph and its subgraphs, without what differs between runs or machines."""
    graphs = [(name, each) for name, each in module.named_modules() if isinstance(each, torch.fx.GraphModule)]
    text = "\n\n".join(_code(name or "forward", each) for name, each in graphs)
    text = re.sub(r", (grid|arguments|tma_descriptor_metadata|views) = ", r",\n        \1 = ", text)
    text = re.sub(r'"tuner": "[0-9a-f.]+", ', "", text)
    return re.sub(r'"(kernel|function)": "[^"]*?([^".:]+)#[0-9a-f]+"', r'"\1": "\2"', text) + "\n"


def _code(name: str, module: torch.fx.GraphModule) -> str:
    code = textwrap.dedent(module.code).strip().replace("def forward(", f"def {name.replace('.', '_')}(", 1)
    without_frees = re.sub(r";  (\w+ = )+None$", "", code, flags=re.MULTILINE)
    return "\n".join(line.rstrip() for line in without_frees.splitlines() if line.strip())
