"""Guards for compiled code that goes to another process, through `caching_precompile` or `aot_compile`.

PyTorch pickles each guard with a snapshot of the values that it reads, and builds it again from that snapshot. It drops
the guards on an object's identity, so kernels are compared by their content instead.
"""

import dataclasses
import functools
import re
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import unique_id
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, DefaultsSource, GlobalSource, GlobalStateSource, get_global_source_name
from torch._guards import ChainedSource, Guard, Source
from triton.backends.driver import DriverBase
from triton.runtime.autotuner import Config
from triton.runtime.driver import driver
from triton.runtime.jit import JITCallable, KernelInterface

from ...caches.code_hash import CodeHash
from ...compat.custom_ops import is_triton_op, op_definition, op_name
from ...fast.api import fast_type, plain_type
from ..addresses import TensorAddress

# They hold locks, binaries or handles of the driver.
_LIVE_TYPES = (KernelInterface, JITCallable, Config, DriverBase, type(driver))
_NAMES_OF_LATER_FRAMES = 1000  # those after a graph break are loaded later


def will_be_saved(output: Any) -> bool:
    """For Dynamo's output graph. `aot_compile` has no package, and shows only in a setting that it turns on."""
    is_ahead_of_time = torch._functorch.config.strict_autograd_cache
    return output.package is not None or torch._dynamo.config.caching_precompile or is_ahead_of_time


class _SameKernel:
    """Tests that a kernel, with its autotuners and heuristics, equals the traced one. It hashes each kernel once."""

    def __init__(self, identity: str, *traced: Any) -> None:
        self._identity, self._verdicts = identity, {id(each): (each, True) for each in traced}

    def __call__(self, kernel: Any) -> bool:
        if id(kernel) not in self._verdicts:
            if not isinstance(kernel, KernelInterface):
                return False
            self._verdicts[id(kernel)] = kernel, CodeHash(kernel).identity == self._identity
        return self._verdicts[id(kernel)][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return _SameKernel, (self._identity,)


def guard_kernel_content(output: Any, source: Source, kernel: Any) -> None:
    if will_be_saved(output):
        test = _SameKernel(CodeHash(kernel).identity, kernel)
        install_guard(source.make_guard(functools.partial(SAME_KERNEL, test=test)))
        if torch._functorch.config.strict_autograd_cache and (root := get_global_source_name(source)) is not None:
            _guard_by_import(output, source, root, test)


def _guard_by_import(output: Any, source: Source, root: str, test: _SameKernel) -> None:
    """`aot_compile` drops each guard on a global, and loads without the frame's globals."""
    imported = output.import_sources.get(root)
    module, start = (imported, f"G[{root!r}]") if imported else (output.global_scope.get("__name__"), "G")
    if module in sys.modules:
        path = source.name.replace(start, "M" if imported else "M.__dict__", 1)
        install_guard(Guard(GlobalStateSource(), functools.partial(GLOBAL_KERNEL, module=module, path=path, test=test)))


def GLOBAL_KERNEL(builder: Any, guard: Guard, module: str, path: str, test: _SameKernel) -> None:
    """It holds if this process has no kernel there, since eager could then launch no other."""
    look_up = eval(f"lambda M: {path}", dict(_get_closure_vars()))

    def check(_: Any) -> bool:
        try:
            kernel = look_up(sys.modules[module])
        except (AttributeError, LookupError, NameError, TypeError):
            return True
        return not isinstance(kernel, KernelInterface) or test(kernel)

    summary = f"{path}, in the module M = {module}, is the Triton kernel that was traced"
    builder.guard_manager.root.add_epilogue_lambda_guard(check, [summary], None)


def SAME_KERNEL(builder: Any, guard: Guard, test: _SameKernel) -> None:
    summary = f"{guard.name} is the Triton kernel that was traced, with the same source, configs and hooks"
    builder.get_guard_manager(guard).add_lambda_guard(test, [summary], None)
    allow_recompilation(builder)


def allow_recompilation(builder: Any) -> None:
    """Loading installs globals with the numbers of another process. Torch 2.11 fails when it comes to use one again."""
    if builder.check_fn_manager.output_graph.skip_guards_check:  # as in all loaded guards
        numbers = (re.fullmatch(r"__builtins_dict___(\d+)", name) for name in builder.runtime_global_scope)
        latest = max((int(each[1]) for each in numbers if each), default=0)
        while int(unique_id("").lstrip("_")) < latest + _NAMES_OF_LATER_FRAMES:
            pass


def install_global(output: Any, prefix: str, value: Any, when_loaded: Any) -> GlobalSource:
    """Puts a value among the frame's globals. A process that loads the guards puts `when_loaded` there."""
    if not will_be_saved(output):
        return GlobalSource(output.install_global(prefix, value))
    name = f"{prefix}_{uuid.uuid4().hex}"  # Dynamo's own numbers start again in each process
    output.install_global_unsafe(name, value)
    install_guard(GlobalSource(name).make_guard(functools.partial(INSTALLED_GLOBAL, name=name, value=when_loaded)))
    return GlobalSource(name)


def by_import(tx: Any, source: Source) -> Source:
    """The source, for code that `aot_compile` loads without the frame's globals. It does repeat Dynamo's imports."""
    module = sys.modules.get(name := tx.output.global_scope.get("__name__"))
    if not will_be_saved(tx.output) or getattr(module, "__dict__", None) is not tx.output.global_scope:
        return source
    if isinstance(source, ChainedSource):
        return dataclasses.replace(source, base=by_import(tx, source.base))
    if type(source) is GlobalSource and not source.global_name.startswith("__import_"):
        return AttrSource(tx.import_source(name), source.global_name)
    return source


def INSTALLED_GLOBAL(builder: Any, guard: Guard, name: str, value: Any) -> None:
    builder.runtime_global_scope.setdefault(name, value)


def patch_guard_pickler(original_reduce: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The snapshot of one of Triton's objects has only the attributes that guards read."""

    def reducer_override(pickler: Any, value: Any) -> Any:
        if id(value) in pickler.missing_values:
            return original_reduce(pickler, value)
        if type(value) is DefaultsSource:  # as for `triton.cdiv`; torch 2.11 cannot load its own pickle of one
            return DefaultsSource, (value.base, value.idx_key, value.is_kw)
        if is_triton_op(value):  # torch 2.11 cannot pickle one
            return op_definition, (op_name(value),)
        if type(value) is TensorAddress:
            return int.__new__, (TensorAddress, int(value)), {**vars(value), "is_snapshot": True}
        if type(value).__module__ == "triton_hop_launcher":  # a `kernel[grid]` that `fast_launch` has made
            return types.SimpleNamespace, (), {"traced": value.traced}
        if not issubclass(type(value), _LIVE_TYPES) and value is not getattr(driver._active, "utils", pickler):
            return original_reduce(pickler, value)
        state = {name: each if _is_read(pickler, each) else ... for name, each in vars(value).items()}
        state.pop("__globals__", None)
        return _blank, (plain_type(value), plain_type(value) is not type(value)), state

    return reducer_override


def _is_read(pickler: Any, value: Any) -> bool:
    """Plain data is kept too, since a property or a comparison may read it unseen."""
    return id(value) in pickler.guard_tree_values or _is_plain(value)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _blank(cls: type, is_fast: bool) -> Any:
    return object.__new__(fast_type(cls) if is_fast else cls)
