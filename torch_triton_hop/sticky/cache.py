"""Chooses the variant for each call of a cached function.

A warm call looks its key (guards/fast_check.py) up in memory. Any other call takes the slow path, which checks the
stored guards of each variant, loads or builds one, and remembers it under the call's key.
"""

import contextlib
import inspect
import logging
import pkgutil
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..compat.private import TensorGuards
from ..errors import (
    ArtifactError,
    DamagedArtifactError,
    ForeignArtifactError,
    MissingArtifactError,
    UncacheableError,
    explained,
)
from ..plugin import capturing
from . import results, runner
from .guards import walk
from .guards.fast_check import CallFlattener, remember
from .guards.state import GuardState
from .manifest import CacheFolder
from .runner import Tensors
from .variant import StickyVariant

_log = logging.getLogger(__name__)

_MANY_VARIANTS = 16
_LOCK = threading.RLock()  # one for all caches, because a build patches torch

CompiledCall = Callable[[Tensors], Any]  # takes the tensors of a flattened call, and returns the function's result
Loaded = tuple[StickyVariant, runner.Run]


class _Dispatcher:
    """Chooses among the variants for the calls with one key, by the metadata of their tensors."""

    def __init__(self) -> None:
        self.keeps_alive: list[Any] = []  # what the key names by id
        self.latest: tuple[Callable[..., bool], CompiledCall] | None = None  # with its tensor guards, which run in C++
        self._by_kinds: dict[Any, list[tuple[StickyVariant, list[int], CompiledCall]]] = {}
        self._by_layouts: dict[Any, tuple[Callable[..., bool], CompiledCall]] = {}

    def add(self, tensors: Tensors, variant: StickyVariant, positions: list[int], call: CompiledCall) -> None:
        """`positions` says which of the tensors are the variant's inputs."""
        self._by_kinds.setdefault(_kinds_of(tensors), []).append((variant, positions, call))

    def find(self, tensors: Tensors) -> CompiledCall | None:
        if (kinds := _kinds_of(tensors)) not in self._by_kinds:
            return None
        layouts = kinds, tuple([(each.shape, each.stride()) for each in tensors])
        if (found := self._by_layouts.get(layouts)) is not None:
            self.latest = found
            return found[1]
        for variant, positions, call in self._by_kinds[kinds]:
            if variant.shape_guards.find_mismatch([tensors[index] for index in positions]) is None:
                if variant.shape_guards.depends_only_on_layouts:
                    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                    self.latest = remember(self._by_layouts, layouts, (guards.check, call))
                return call
        return None


def _kinds_of(tensors: Tensors) -> Any:
    kinds = [
        (type(each), each.dtype, each.device, each.ndim, each.requires_grad, walk.is_plain_memory(each))
        for each in tensors
    ]
    return torch.is_inference_mode_enabled(), *kinds  # TensorGuards hold only in the mode in which they were made


class StickyCache:
    """The cache of one function in one mode."""

    def __init__(self, function: Callable[..., Any], name: str, directory: Path | None, mode: str) -> None:
        self._function, self._name, self._mode, self._disk = function, name, mode, CacheFolder(directory, name)
        self._loaded: list[Loaded] = []
        self._flattener = CallFlattener(function, [])  # with the global sources of all loaded variants
        self._dispatchers: dict[Any, _Dispatcher] = {}  # by key

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, tensors = self._flattener.flatten(args, kwargs)
        call = None
        if (dispatcher := self._dispatchers.get(key)) is not None:
            if (latest := dispatcher.latest) is not None and latest[0](*tensors):
                return latest[1](tensors)
            call = dispatcher.find(tensors)
        if call is None:
            with _LOCK:
                call, tensors = self._handle_miss(args, kwargs)
        return call(tensors)

    def _handle_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CompiledCall, list[torch.Tensor]]:
        """The slow path. Returns what to run, and the tensors to run it on."""
        bound = inspect.signature(self._function, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        self._refuse_gradients(GuardState(self._function, bound.arguments, ()))
        variant, run = self._find_variant(bound)
        state = variant.guard_state(self._function, bound.arguments)
        if variant.needs_eager_call(state):
            return lambda _: self._run_eagerly(variant, args, kwargs), []
        if new := [each for each in variant.global_sources if each not in self._flattener.sources]:
            self._flattener = CallFlattener(self._function, [*self._flattener.sources, *new])
            self._dispatchers = {}
        key, tensors = self._flattener.flatten(args, kwargs)
        indices = {id(each): index for index, each in enumerate(tensors)}
        positions = [indices[id(state.tensors[path])] for path in variant.input_paths]
        call = self._make_call(variant, run, state, positions)
        dispatcher = self._dispatchers.get(key) or remember(self._dispatchers, key, _Dispatcher())
        dispatcher.keeps_alive.extend(filter(None, map(walk.object_named_by_id, state.values)))
        dispatcher.add(tensors, variant, positions, call)
        return call, tensors

    def _run_eagerly(self, variant: StickyVariant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _log.info("The sticky cache `%s` runs its function once, since that fills in a value", self._name)
        with capturing() if variant.artifact.kind == "program" else contextlib.nullcontext():  # to launch on the CPU
            return self._function(*args, **kwargs)

    def _refuse_gradients(self, state: GuardState) -> None:
        for path, tensor in state.tensors.items():
            if path in state.argument_paths and tensor.requires_grad and torch.is_grad_enabled():
                raise runner.no_backward_error(self._name, path)

    def _make_call(
        self, variant: StickyVariant, run: runner.Run, state: GuardState, positions: list[int]
    ) -> CompiledCall:
        name, paths = self._name, variant.input_paths
        rebuild = results.make_rebuilder(
            variant.results, lambda path: state.classes.get(path) or pkgutil.resolve_name(path)
        )
        requiring_grad = (index for index, path in enumerate(paths) if state.tensors[path].requires_grad)
        weight = next(requiring_grad, None) if torch.is_grad_enabled() else None
        written = [paths[index] for index in variant.mutated if paths[index] in state.argument_paths]
        if weight is not None and any(state.tensors[path].is_floating_point() for path in written):
            raise runner.no_backward_error(name, paths[weight])  # in eager, those arguments would then require grad
        in_order = positions == list(range(len(positions)))

        def call(tensors: Tensors) -> Any:
            inputs = tensors if in_order and len(tensors) == len(positions) else [tensors[index] for index in positions]
            outputs = run(inputs)
            if weight is not None:
                outputs = runner.RaiseInBackward.apply((name, paths[weight]), inputs[weight], outputs)
            return rebuild(outputs, inputs)

        return call

    def _find_variant(self, call: inspect.BoundArguments) -> Loaded:
        for variant, run in self._loaded:
            if not variant.find_mismatches(self._function, call.arguments):
                return variant, run
        stored = None if self._mode == "compile" else self._try_load(call.arguments)
        self._loaded.append(stored or self._build(call))
        return self._loaded[-1]

    def _try_load(self, arguments: Mapping[str, Any]) -> Loaded | None:
        """Loads the stored variant that fits. If none does, returns None, or raises in the `runtime` mode."""
        try:
            found = self._load(arguments)
        except ArtifactError as error:
            if self._mode == "runtime":
                cause = f"The sticky cache `{self._name}` in {self._disk.folder} {error}."
                remedy = "Make this call once with TORCH_COMPILE_STICKY_CACHE set to `compile` or `auto`."
                raise type(error)(explained(cause, remedy)) from None
            _log.info("The sticky cache `%s` %s", self._name, error)
            return None
        _log.info("Loaded the sticky cache `%s` from %s", self._name, self._disk.folder)
        return found

    def _load(self, arguments: Mapping[str, Any]) -> Loaded:
        """Loads the stored variant that fits. If none does, raises the first mismatch of the nearest one."""
        variants, mismatches = self._disk.variants(), []
        for variant, manifest in variants:
            if reasons := variant.find_mismatches(self._function, arguments):
                mismatches.append(reasons)
                continue
            try:
                return variant, runner.load(variant, manifest.read(variant.artifact))
            except DamagedArtifactError as damage:
                if self._disk.variants() != variants:  # another process has just replaced it
                    return self._load(arguments)
                mismatches.insert(0, [damage])
        mismatches.sort(key=lambda reasons: (isinstance(reasons[0], ForeignArtifactError), len(reasons)))
        raise mismatches[0][0] if mismatches else MissingArtifactError("has no artifact")

    def _build(self, call: inspect.BoundArguments) -> Loaded:
        from .building import build  # it imports the compiler, which a process that only loads must not

        self._disk.check_writable()
        if len(self._loaded) + 1 == _MANY_VARIANTS:
            why = self._loaded[-1][0].find_mismatches(self._function, call.arguments)[0]
            warnings.warn(f"The sticky cache `{self._name}` keeps building: the last variant {why}.", stacklevel=1)
        start = time.perf_counter()
        variant, data = build(self._function, call)
        if reasons := variant.find_mismatches(self._function, call.arguments):  # or each call would build again
            cause = f"What was just built {reasons[0]}."
            raise UncacheableError(explained(cause, "Keep that fixed, or out of the function."))
        run = runner.load(variant, data)
        self._disk.add(variant, data)
        seconds = time.perf_counter() - start
        _log.info("Built the sticky cache `%s` in %s, in %.1f s", self._name, self._disk.folder, seconds)
        return variant, run
