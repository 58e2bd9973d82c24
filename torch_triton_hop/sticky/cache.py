"""One function's sticky cache in one mode: finds the variant for a call, and remembers the answer."""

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
from torch._C._dynamo.guards import TensorGuards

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
from .guards.flatten import Flattener
from .guards.state import Circumstances
from .manifest import Store
from .runner import Tensors
from .variant import Variant, name_of

_log = logging.getLogger(__name__)

_MOST_REMEMBERED = 1024
_MANY_VARIANTS = 16

# A build patches torch for a while.
_LOCK = threading.RLock()

Call = Callable[[Tensors], Any]  # of the tensors that `flatten` finds


class _Answers:
    """What to run for the calls of one structure, by the layouts of their tensors."""

    def __init__(self) -> None:
        self.keeps_alive: list[Any] = []  # what the structure names by id
        self.latest: tuple[Callable[..., bool], Call] | None = None  # with a check in C++ that tensors are like its own
        self._by_kinds: dict[Any, list[tuple[Variant, list[int], Call]]] = {}
        self._by_layouts: dict[Any, tuple[Callable[..., bool], Call]] = {}

    def add(self, tensors: Tensors, variant: Variant, positions: list[int], call: Call) -> None:
        self._by_kinds.setdefault(_kinds(tensors), []).append((variant, positions, call))

    def find(self, tensors: Tensors) -> Call | None:
        if (kinds := _kinds(tensors)) not in self._by_kinds:
            return None
        layouts = kinds, tuple([(each.shape, each.stride()) for each in tensors])
        found = self._by_layouts.get(layouts) or self._for_new_layouts(layouts, tensors)
        if found is not None and found[0] is not None:
            self.latest = found
        return found and found[1]

    def _for_new_layouts(self, layouts: Any, tensors: Tensors) -> Any:
        for variant, positions, call in self._by_kinds[layouts[0]]:
            if variant.sizes.misfit([tensors[index] for index in positions]) is None:
                if not variant.sizes.sees_only_layouts:
                    return None, call
                guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                return _remember(self._by_layouts, layouts, (guards.check, call))
        return None


def _kinds(tensors: Tensors) -> Any:
    kinds = [
        (type(each), each.dtype, each.device, each.ndim, each.requires_grad, walk.is_plain_memory(each))
        for each in tensors
    ]
    return torch.is_inference_mode_enabled(), *kinds  # the guards would miss for ever after a change of that mode


class Cache:
    def __init__(self, function: Callable[..., Any], name: str, directory: Path | None, mode: str) -> None:
        self._function, self._name, self._mode, self._store = function, name, mode, Store(directory, name)
        self._loaded: list[tuple[Variant, runner.Run]] = []
        self._flattener = Flattener(function, [])  # with all the globals that the loaded variants read
        self._answers: dict[Any, _Answers] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        structure, tensors = self._flattener.flatten(args, kwargs)
        call = None
        if (answers := self._answers.get(structure)) is not None:
            if (latest := answers.latest) is not None and latest[0](*tensors):
                return latest[1](tensors)
            call = answers.find(tensors)
        if call is None:
            with _LOCK:
                call, tensors = self._answer(args, kwargs)
        return call(tensors)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[torch.Tensor]]:
        """Finds or builds the variant for a new kind of call, and remembers it. Returns what to run, and on what."""
        bound = inspect.signature(self._function, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        self._refuse_gradients(Circumstances.of(self._function, bound.arguments, ()))
        variant, run = self._find(bound)
        seen = variant.circumstances(self._function, bound.arguments)
        if variant.would_change(seen):
            return lambda _: self._run_function(variant, args, kwargs), []
        if not set(variant.places) <= set(self._flattener.places):
            self._flattener = Flattener(self._function, list(dict.fromkeys((*self._flattener.places, *variant.places))))
            self._answers = {}
        structure, tensors = self._flattener.flatten(args, kwargs)
        indices = {id(each): index for index, each in enumerate(tensors)}
        positions = [indices[id(seen.tensors[path])] for path in variant.sizes.layouts]
        call = self._call_of(variant, run, seen, positions)
        answers = self._answers.get(structure) or _remember(self._answers, structure, _Answers())
        answers.keeps_alive.extend(filter(None, map(walk.named_by_id, seen.values)))
        answers.add(tensors, variant, positions, call)
        return call, tensors

    def _run_function(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _log.info("The sticky cache `%s` runs its function once, since that fills in a value", self._name)
        with capturing() if variant.artifact.kind == "program" else contextlib.nullcontext():  # to launch on the CPU
            return self._function(*args, **kwargs)

    def _refuse_gradients(self, seen: Circumstances) -> None:
        for path, tensor in seen.tensors.items():
            if path in seen.passed and tensor.requires_grad and torch.is_grad_enabled():
                raise runner.no_gradients(self._name, path)

    def _call_of(self, variant: Variant, run: runner.Run, seen: Circumstances, positions: list[int]) -> Call:
        rebuild = results.rebuilder(variant.results, lambda path: seen.classes.get(path) or pkgutil.resolve_name(path))
        paths = list(variant.sizes.layouts)
        requiring_grad = (index for index, path in enumerate(paths) if seen.tensors[path].requires_grad)
        weight = next(requiring_grad, None) if torch.is_grad_enabled() else None
        name = self._name
        written = [paths[index] for index in variant.mutated if paths[index] in seen.passed]
        if weight is not None and any(seen.tensors[path].is_floating_point() for path in written):
            raise runner.no_gradients(name, paths[weight])  # eager would tie those arguments to it
        in_order = positions == list(range(len(positions)))

        def call(tensors: Tensors) -> Any:
            inputs = tensors if in_order and len(tensors) == len(positions) else [tensors[index] for index in positions]
            outputs = run(inputs)
            if weight is not None:
                outputs = runner.WithoutGradients.apply((name, paths[weight]), inputs[weight], outputs)
            return rebuild(outputs, inputs)

        return call

    def _find(self, call: inspect.BoundArguments) -> tuple[Variant, runner.Run]:
        for variant, run in self._loaded:
            if not self._misfits(variant, call.arguments):
                return variant, run
        stored = None if self._mode == "compile" else self._load_if_possible(call.arguments)
        self._loaded.append(stored or self._build(call))
        return self._loaded[-1]

    def _load_if_possible(self, arguments: Mapping[str, Any]) -> tuple[Variant, runner.Run] | None:
        """The stored variant that fits. If none does, returns None, or raises in the `runtime` mode."""
        try:
            found = self._load(arguments)
        except ArtifactError as error:
            if self._mode == "runtime":
                cause = f"The sticky cache `{self._name}` in {self._store.folder} {error}."
                remedy = "Make this call once with TORCH_COMPILE_STICKY_CACHE set to `compile` or `auto`."
                raise type(error)(explained(cause, remedy)) from None
            _log.info("The sticky cache `%s` %s", self._name, error)
            return None
        _log.info("Loaded the sticky cache `%s` from %s", self._name, self._store.folder)
        return found

    def _load(self, arguments: Mapping[str, Any]) -> tuple[Variant, runner.Run]:
        """The stored variant that fits. If none does, raises what speaks against the one that comes nearest."""
        variants, misfits = self._store.variants(), []
        for variant, manifest in variants:
            if reasons := self._misfits(variant, arguments):
                misfits.append(reasons)
                continue
            try:
                return variant, runner.load(variant, manifest.read(variant.artifact))
            except DamagedArtifactError as damage:
                if self._store.variants() != variants:  # another process has just replaced it
                    return self._load(arguments)
                misfits.insert(0, [damage])
        misfits.sort(key=lambda reasons: (isinstance(reasons[0], ForeignArtifactError), len(reasons)))
        raise misfits[0][0] if misfits else MissingArtifactError("has no artifact")

    def _misfits(self, variant: Variant, arguments: Mapping[str, Any]) -> list[ArtifactError]:
        if reason := variant.foreignness(name_of(self._function)):
            return [reason]
        return variant.misfits(variant.circumstances(self._function, arguments))

    def _build(self, call: inspect.BoundArguments) -> tuple[Variant, runner.Run]:
        from .building import build  # it imports the compiler, which a process that only loads must not

        self._store.check_writable()
        if len(self._loaded) + 1 == _MANY_VARIANTS:
            why = self._misfits(self._loaded[-1][0], call.arguments)[0]
            warnings.warn(f"The sticky cache `{self._name}` keeps building: the last variant {why}.", stacklevel=1)
        start = time.perf_counter()
        variant, data = build(self._function, call)
        if reasons := self._misfits(variant, call.arguments):  # or each call would build again
            cause = f"What was just built {reasons[0]}."
            raise UncacheableError(explained(cause, "Keep that fixed, or out of the function."))
        run = runner.load(variant, data)
        self._store.add(variant, data)
        seconds = time.perf_counter() - start
        _log.info("Built the sticky cache `%s` in %s, in %.1f s", self._name, self._store.folder, seconds)
        return variant, run


def _remember(memory: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
    return value
