"""What `explain` needs to compile a function once more, apart from the user's own compilations of it."""

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..utils.patching import replace, wrap

FRAME_CONVERSION = "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__"
BREAK_REPORT = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break"

# Beyond those that `install()` checks.
HOOKS = (
    FRAME_CONVERSION,
    BREAK_REPORT,
    "torch:_TorchCompileInductorWrapper",
    "torch._C:_current_graph_task_id",
    "torch._C._autograd:_get_sequence_nr",
    "torch._C._dynamo.eval_frame:reset_code",
    "torch._dynamo.eval_frame:OptimizedModule",
    "torch._dynamo.eval_frame:innermost_backend",
    "torch._dynamo.pgo:CodeState",
    "torch._dynamo.pgo:_CODE_STATE",
    "torch._inductor.compile_fx:compile_fx",
)


class CompileRequest(NamedTuple):
    """What `torch.compile` was given."""

    function: Callable[..., Any]
    dynamic: bool | None
    backend: str
    options: dict[str, Any]  # Inductor's
    fullgraph: bool = False


def read_compile_request(fn: Callable[..., Any]) -> CompileRequest:
    """What `torch.compile` was given to make `fn`. For a function that it has not made, the defaults."""
    eval_frame, function, context = torch._dynamo.eval_frame, fn, None
    if isinstance(fn, eval_frame.OptimizedModule):
        function, context = fn._orig_mod, fn.dynamo_ctx
    elif isinstance(fn, torch.nn.Module):
        context = _context_of(fn._compiled_call_impl)
    elif isinstance(fn, types.MethodType):
        context = _context_of(fn.__func__)
        function = fn if context is None else types.MethodType(eval_frame.innermost_fn(fn.__func__), fn.__self__)
    elif (context := _context_of(fn)) is not None:
        function = eval_frame.innermost_fn(fn)
    if not callable(getattr(context, "callback", None)):
        return CompileRequest(fn, None, "inductor", {})
    backend = eval_frame.innermost_backend(context.callback)  # type: ignore[union-attr]
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
    options, fullgraph = _inductor_options(backend, name), getattr(context, "fullgraph", False)
    return CompileRequest(function, getattr(backend, "dynamic", None), name, options, fullgraph)


def _context_of(wrapper: Any) -> Any:
    """Dynamo's context in a function that `torch.compile` has returned, and None for any other."""
    if not inspect.isfunction(wrapper) or torch._dynamo.eval_frame.innermost_fn(wrapper) is wrapper:
        return None
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)).get("self")
    return cell and cell.cell_contents


def _inductor_options(backend: Any, name: str) -> dict[str, Any]:
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return dict(backend.config)
    if name != "triton_hop":
        return {}
    given = getattr(backend, "kwargs", {})
    return torch._TorchCompileInductorWrapper(given.get("mode"), given.get("options"), backend.dynamic).config


@contextlib.contextmanager
def isolate_dynamo() -> Iterator[None]:
    """Dynamo starts with no memory of earlier shapes, and afterwards has none of what it has compiled meanwhile.

    It cannot forget single entries, and those that stay count towards a function's limit of recompilations.
    """
    converted: dict[int, types.CodeType] = {}

    def patch_conversion(original: Callable[..., Any]) -> Callable[..., Any]:
        def convert(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            converted[id(frame.f_code)] = frame.f_code
            return original(wrapper, frame, *args, **kwargs)

        return convert

    pgo = torch._dynamo.pgo
    with (
        wrap(FRAME_CONVERSION, patch_conversion),
        replace(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)),
        torch._dynamo.config.patch(automatic_dynamic_local_pgo=False, automatic_dynamic_remote_pgo=False),
    ):
        try:
            yield
        finally:
            for code in converted.values():
                torch._C._dynamo.eval_frame.reset_code(code)
