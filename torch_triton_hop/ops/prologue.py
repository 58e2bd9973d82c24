"""What a compiled graph does before it runs. It is kept on AOTAutograd's metadata, which is saved with the graph.

So it is also done by what `aot_compile`, `caching_precompile` and `standalone_compile` load without tracing.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config as inductor_config
from torch.fx import GraphModule

from ..caches.code_hash import Expected, hash_of_op, hash_of_tuner
from ..compat.custom_ops import traced_functions
from ..errors import KernelChangedError, explained
from ..runtime.saved_tensors import WATCHED, before_writes, may_be_address
from ..utils.user_code import line_of_node
from .graph_utils import all_nodes, descriptions_of, triton_op_of
from .hop import mutation, setting
from .in_place.effects import MemoryUsage, example_of

_ATTRIBUTE = "triton_hop_prologue"


class _Code(NamedTuple):
    """Python that has run while the graph was traced, and that no guard covers under `standalone_compile`."""

    op: str | None  # None for an autotuner's hooks
    line: str
    digest: Expected

    def check(self) -> None:
        if (self.op is None or traced_functions(self.op) is not None) and not self.digest.holds():
            what = "A hook of the launch's autotuner" if self.op is None else f"The code of {self.op}"
            cause = f"{what} has changed since the graph was saved, or reads a file, which may have changed."
            raise KernelChangedError(explained(cause, "Compile and save again. Read files at import.", self.line))


class _Prologue(NamedTuple):
    written: Sequence[int]  # the inputs that launches may write, counted from the end: AOTAutograd prepends weights
    addresses: Sequence[int]  # constants through which they may write
    code: Sequence[_Code]


_PROLOGUE: contextvars.ContextVar[_Prologue | None] = contextvars.ContextVar("prologue", default=None)


def patch_backend_for_prologue(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        with setting(_PROLOGUE, _prologue_of(module) if isinstance(module, GraphModule) else None):
            return original_call(backend, module, inputs, **kwargs)

    return compile_graph


def _prologue_of(module: GraphModule) -> _Prologue | None:
    code = list(_traced_code(module)) if inductor_config.triton.autotune_at_compile_time else []
    prologue = _Prologue((), (), code) if (usage := MemoryUsage.of(module)) is None else _with_writes(usage, code)
    return prologue if any(prologue) else None


def _with_writes(usage: MemoryUsage, code: list[_Code]) -> _Prologue:
    """A launch that follows addresses may be given one as a number."""
    inputs, follows = usage.module.graph.find_nodes(op="placeholder"), usage.total.uses_addresses
    written = [
        index - len(inputs)
        for index, node in enumerate(inputs)
        if usage.memory.get(node) in usage.total.written or (follows and isinstance(example_of(node), torch.SymInt))
    ]
    launches = (node for node in all_nodes(usage.module) if follows and node.target is mutation)
    addresses = {each for node in launches for each in node.kwargs["arguments"].values() if may_be_address(each)}
    return _Prologue(written, sorted(addresses), code)


def _traced_code(module: GraphModule) -> Iterator[_Code]:
    digest = functools.cache(Expected.now)
    for node in all_nodes(module):
        if (op := triton_op_of(node)) is not None:
            yield _Code(op, line_of_node(node), digest(hash_of_op, op))
        for description in descriptions_of(node):
            if (tuning := description.tuning) is not None:
                yield _Code(None, line_of_node(node), digest(hash_of_tuner, tuning.tuner, description.kernel))


def checked_digests() -> list[str]:
    """For the key of AOTAutograd's cache, which must not serve a graph whose prologue would raise."""
    return [] if (prologue := _PROLOGUE.get()) is None else [each.digest.result for each in prologue.code]


def patch_stage2_compile(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    def aot_stage2_compile(state: Any, *args: Any, **kwargs: Any) -> Any:
        if (prologue := _PROLOGUE.get()) is not None:
            setattr(state.fw_metadata, _ATTRIBUTE, prologue)
        with setting(_PROLOGUE, None):
            return original_compile(state, *args, **kwargs)

    return aot_stage2_compile


def patch_wrapper_for_prologue(original_post_compile: Callable[..., Any]) -> Callable[..., Any]:
    def post_compile(*args: Any, runtime_metadata: Any, **kwargs: Any) -> Any:
        compiled = original_post_compile(*args, runtime_metadata=runtime_metadata, **kwargs)
        prologue = getattr(runtime_metadata, _ATTRIBUTE, None)
        return compiled if prologue is None else _with_prologue(compiled, prologue)

    return post_compile


def _with_prologue(compiled: Callable[[list[Any]], Any], prologue: _Prologue) -> Callable[[list[Any]], Any]:
    unchecked = list({id(each.digest): each for each in prologue.code}.values())

    @functools.wraps(compiled)
    def run(inputs: list[Any]) -> Any:
        if unchecked:  # at the first call, since a graph may be loaded before its kernels are defined
            for each in unchecked:
                each.check()
            unchecked.clear()
        if WATCHED:
            before_writes((*(inputs[position] for position in prologue.written), *prologue.addresses))
        return compiled(inputs)

    return run
