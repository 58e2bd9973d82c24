"""Exports a function with every tensor that it can reach as an input.

Which tensors those are, and whether the code looks at autograd, at alignment or at the type of a size, shows only while
it runs. So a trace restarts whenever it finds more than it has allowed for.
"""

import contextlib
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from ...capture.launch import CUT_FROM_STORAGES
from ...compat.private import DisableTorchFunction, disable_current_modes, is_fake, storage_address
from ...errors import UncacheableError, explained
from ...ops.checks.assertions import assert_address
from ...ops.graph_utils import all_nodes
from ...ops.hop import setting
from ...utils.patching import replace
from .. import results
from ..guards import walk
from ..guards.state import GlobalSource, GuardState, globals_of, is_within
from .fakes import FakeInputMode, check_no_attributes, specialize_formatted_sizes
from .find_globals import GlobalsFinder, Refusal
from .side_effects import UndoLog, check_mutations, hidden_state_error

# Code with none of these names cannot tell whether autograd is on, so one variant serves either way.
_AUTOGRAD_NAMES = frozenset(("requires_grad", "is_leaf", "Parameter", "is_grad_enabled", "is_inference_mode_enabled"))


class _Restart(BaseException):
    """Ends a trace that needs more inputs. It passes through the function, which may catch any Exception."""


class Tracer:
    """Traces one call. After `export()`, its public attributes describe the program."""

    def __init__(self, function: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self._function, self._call, self._undo_log = function, call, UndoLog()
        self.finder = GlobalsFinder(globals_of(function), self._on_new_sources)
        self.results: Any = None  # see results.py
        self.moduli: dict[str, int] = {}  # by path: the function tests this tensor's address modulo this number

    @property
    def reads_autograd(self) -> bool:
        return not _AUTOGRAD_NAMES.isdisjoint(self.finder.names)

    def guard_state(self) -> GuardState:
        return GuardState(self._function, self._call.arguments, self.finder.sources, self.reads_autograd)

    def export(self) -> tuple[ExportedProgram, GuardState]:
        """Returns the program, and the guard state that a first call leaves. All side effects are undone.

        The function is exported twice, the second time after the side effects of the first. The two must agree.
        """
        self._on_new_sources([])
        try:
            first = _summarize(self._export_once()), self.results
            after_first = self.guard_state()
            program = self._export_once()
            changed_again = after_first.changed_paths(self.guard_state())
        except Refusal as refusal:
            raise refusal.args[0] from None
        finally:
            self._undo_log.undo()
        if changed_again:
            cause = f"The function changes `{changed_again[0]}` on each call, which a cached call would not do."
            raise UncacheableError(explained(cause, "Do that outside of it, or write a tensor in place."))
        if self.finder.logged_at is not None:
            raise hidden_state_error("a logger on each call", self.finder.logged_at)
        if first != (_summarize(program), self.results):
            cause = "Two traces of the function differ, so it depends on chance or on earlier calls."
            raise UncacheableError(explained(cause, "Pass that as a tensor."))
        self._check_opaque_objects()
        _check_constants(program)
        return program, after_first

    def _export_once(self) -> ExportedProgram:
        while True:
            assumed, was_static = self._assumptions(), self.finder.needs_static_sizes
            try:
                program = self._try_export()
                if assumed == self._assumptions():
                    return program
            except _Restart:
                pass
            except TypeError as error:  # the code may have used a size as a key
                if was_static or not re.search("unhashable.*SymInt", str(error)):
                    raise
                self.finder.needs_static_sizes = True
            self._undo_log.undo()

    def _assumptions(self) -> tuple[bool, bool, dict[str, int]]:
        """What the example inputs are made for."""
        return self.finder.needs_static_sizes, self.reads_autograd, dict(self.moduli)

    def _try_export(self) -> ExportedProgram:
        state = self.guard_state()
        examples = tuple(self._make_example(path, tensor) for path, tensor in state.tensors.items())
        dynamic_paths = () if self.finder.needs_static_sizes else state.argument_paths
        shapes = tuple(
            [Dim.AUTO if path in dynamic_paths and size > 1 else Dim.STATIC for size in tensor.shape]
            for path, tensor in state.tensors.items()
        )
        module = _Forward(lambda fakes: self._run(state, fakes))
        with contextlib.nullcontext() if self.reads_autograd else without_autograd():
            program = torch.export.export(module, examples, dynamic_shapes=shapes and (shapes,), strict=False)
        paths = dict(zip(map(storage_address, inputs_of(program)), state.tensors, strict=True))
        for node in all_nodes(program.graph_module):
            if node.target is assert_address and (path := paths.get(storage_address(node.args[0].meta["val"]))):
                self.moduli[path] = max(self.moduli.get(path, 1), node.args[3])
        return program

    def _make_example(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        with without_autograd():
            example = _detach_storage(tensor, self.moduli.get(path, 1))
        if self.reads_autograd and isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(example, tensor.requires_grad)
        return example.requires_grad_(self.reads_autograd and tensor.requires_grad)

    def _run(self, state: GuardState, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The `forward` that export traces."""
        result = self._call_function(state, fakes)
        outputs: list[torch.Tensor] = []
        self.results = results.Encoder(list(state.tensors.values()), fakes, outputs, self._find_class).encode(result)
        for each in (*fakes, *filter(is_fake, outputs)):
            check_no_attributes(each)
        if any(each.requires_grad and each.is_leaf and not each._is_view() for each in outputs):
            cause = "The function returns a tensor that it makes require grad."
            raise UncacheableError(explained(cause, "Do that outside of it."))
        return outputs or [torch.empty(0, device="cpu")]  # a program without outputs cannot be saved

    def _call_function(self, state: GuardState, fakes: Sequence[torch.Tensor]) -> Any:
        """Calls it with `fakes` in place of the tensors in `state`, and checks its side effects."""
        arguments, by_path = self._call.arguments, dict(zip(state.tensors, fakes, strict=True))
        passed = {name: by_path[name] for name in arguments if _can_pass_fake(state, name)}
        held = [real for path, real in state.tensors.items() if path not in passed]
        mode = FakeInputMode(dict(zip(map(id, state.tensors.values()), fakes, strict=True)), held)
        call = inspect.BoundArguments(self._call.signature, {**arguments, **passed})
        before, was_grad_enabled = GuardState(self._function, arguments, self.finder.sources), torch.is_grad_enabled()
        cut = with_storages_cut(state)
        with cut, _untraced_imports(), specialize_formatted_sizes(), self.finder.profile(), mode.activate():
            result = self._function(*call.args, **call.kwargs)
        if mode.uses_storage_offset:
            self.finder.names["storage_offset"] = None
        if torch.is_grad_enabled() != was_grad_enabled:
            raise hidden_state_error("`torch.set_grad_enabled` outside of a `with` statement")
        check_mutations(before, GuardState(self._function, arguments, self.finder.sources))
        self._undo_log.check_lru_caches()
        return result

    def _on_new_sources(self, new: list[GlobalSource]) -> list[Any]:
        """Saves and returns all that the function can now reach. Restarts the trace if a new source has a tensor."""
        for source in new:
            if source.is_variable:
                self._undo_log.save_global(source.namespace(self._function), source.name)
        state = self.guard_state()
        self._undo_log.save_values(state.values)
        for path in (*state.tensors, *state.aliases):
            tensor = state.tensor_at(path)
            if tensor is not None and any(is_within(path, str(source)) for source in new) and not is_fake(tensor):
                raise _Restart
        return state.values

    def _check_opaque_objects(self) -> None:
        """Raises if the code names an object whose state has no guard. One that it can merely reach does no harm."""
        for path, kind in self.guard_state().opaque.items():
            # The last name in the path that the user has chosen: no key, dunder or field of a `functools.partial`.
            names = re.findall(r"(?<!\w)(?!__|(?:args|keywords|func)\b)[^\W\d]\w*", re.sub(r"\[.*?\]", "", path))
            if names[-1] in self.finder.names:
                raise hidden_state_error(f"`{path}`, a {kind.__qualname__}")

    def _find_class(self, cls: type) -> str:
        for path, each in self.guard_state().classes.items():
            if each is cls:
                return path
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(name := f"{cls.__module__}:{cls.__qualname__}") is cls:
                return name
        cause = f"The function returns a {cls.__qualname__}, a class that a cached call could not find."
        raise UncacheableError(explained(cause, "Define it outside of the function."))


class _Forward(torch.nn.Module):
    """Holds only a closure, since export would take any tensor among its attributes for a constant."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *fakes: torch.Tensor) -> Any:
        return self._run(fakes)


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def inputs_of(program: ExportedProgram) -> list[torch.Tensor]:
    placeholders = program.graph.find_nodes(op="placeholder")
    names = set(program.graph_signature.user_inputs)
    return [node.meta["val"] for node in placeholders if node.name in names]


def _can_pass_fake(state: GuardState, name: str) -> bool:
    """Whether the argument is a tensor that nothing could tell from its fake: it has no attributes and no alias."""
    tensor = state.tensors.get(name)
    return type(tensor) is torch.Tensor and not walk.unpack_tensor(tensor)[1] and name not in state.aliases.values()


def with_storages_cut(state: GuardState) -> contextlib.AbstractContextManager[None]:
    """So that a kernel may still step out of a view, into the part of its storage that the trace does not see."""
    unseen = (each.untyped_storage().nbytes() - each.nbytes for each in state.tensors.values())
    return setting(CUT_FROM_STORAGES, max([0, *unseen]))


def _detach_storage(tensor: torch.Tensor, modulus: int) -> torch.Tensor:
    """The same memory in a storage of its own, since the next call's tensors may be views of anything, or of nothing.

    The storage offset keeps the address modulo `modulus`.
    """
    if not tensor.numel():
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    offset = min(tensor.data_ptr() % modulus // tensor.element_size(), tensor.storage_offset())
    memory = tensor.untyped_storage()[(tensor.storage_offset() - offset) * tensor.element_size() :]
    return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())


def _untraced_imports() -> contextlib.AbstractContextManager[None]:
    """Turns tracing off inside imports, so that no module is left with fake tensors."""
    machinery: Any = importlib._bootstrap
    original = machinery._find_and_load

    def find_and_load(*args: Any) -> Any:
        with disable_current_modes(), DisableTorchFunction():
            return original(*args)

    return replace(machinery, "_find_and_load", find_and_load)


def _summarize(program: ExportedProgram) -> list[Any]:
    """The program's code and constants, for comparing two traces."""
    codes = [each.code for each in program.graph_module.modules() if isinstance(each, GraphModule)]
    return [codes, [repr(each.tolist()) for each in program.constants.values() if isinstance(each, torch.Tensor)]]


def _check_constants(program: ExportedProgram) -> None:
    """Raises if the program holds a tensor that could change unseen: any but those from `torch.tensor(...)`."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.find_nodes(op="placeholder"):
        users = {user.target for user in node.users} - {torch.ops.aten.lift_fresh_copy.default}
        if users and node.name in constants:
            cause = (
                f"The function uses a tensor of the shape {list(node.meta['val'].shape)} that lies where the cache "
                "cannot look, such as in a `functools.lru_cache`. "
                "Or it wraps one, as `torch.nn.Parameter(buffer)` does."
            )
            raise UncacheableError(explained(cause, "Pass it as an argument, or keep it in a module or a global."))
