"""Exports a function with every tensor that it can see as an input."""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import is_fake
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from ...errors import UncacheableError, explained
from ...ops.checks.assertions import assert_address
from ...ops.graph_utils import all_nodes
from .. import results
from ..guards.state import Circumstances
from .fakes import check_is_plain
from .find_globals import Refusal, uses_hidden_state
from .sandbox import Sandbox, TensorsFound


class Tracing:
    def __init__(self, function: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self._function, self._call = function, call
        self.sandbox = Sandbox(function, call.arguments)
        self.results: Any = None
        self.moduli: dict[str, int] = {}  # by path: the function tests this tensor's address modulo this number
        self.afterwards = Circumstances()  # as the first trace leaves them

    def export(self) -> ExportedProgram:
        """Exports twice, the second time after the side effects of the first. Raises unless the two agree."""
        try:
            with self.sandbox:
                first = _contents(self._export()), self.results
                self.afterwards = self.sandbox.circumstances()
                program = self._export()
                changed_again = self.afterwards.differences(self.sandbox.circumstances())
        except Refusal as refusal:
            raise refusal.args[0] from None
        if changed_again:
            cause = f"The function changes `{changed_again[0]}` on each call, which a cached call would not do."
            raise UncacheableError(explained(cause, "Do that outside of it, or write a tensor in place."))
        if (line := self.sandbox.discovery.logged_at) is not None:
            raise uses_hidden_state("a logger on each call", line)
        if first != (_contents(program), self.results):
            cause = "Two traces of the function differ, so it depends on chance or on earlier calls."
            raise UncacheableError(explained(cause, "Pass that as a tensor."))
        self.sandbox.check_all_was_seen()
        _check_constants(program)
        return program

    def changed_paths(self) -> list[str]:
        return self.sandbox.circumstances().differences(self.afterwards)

    def _export(self) -> ExportedProgram:
        """Starts again whenever a trace shows that the function looks at more than that trace allowed for."""
        while True:
            seen, saw_autograd = self.sandbox.circumstances(), self.sandbox.sees_autograd
            was_static = self._is_static()
            examples = tuple(self._example(path, each) for path, each in seen.tensors.items())
            dynamic = tuple(
                [Dim.AUTO if path in seen.passed and size > 1 and not was_static else Dim.STATIC for size in each.shape]
                for path, each in seen.tensors.items()
            )
            with self._until_restart(), contextlib.nullcontext() if saw_autograd else without_autograd():
                module = _Forward(self._run, seen)
                program = torch.export.export(module, examples, dynamic_shapes=dynamic and (dynamic,), strict=False)
                tests_alignment = self._note_alignment_tests(program, list(seen.tensors))
                if not tests_alignment and (saw_autograd, was_static) == (
                    self.sandbox.sees_autograd,
                    self._is_static(),
                ):
                    return program
            self.sandbox.undo()

    def _is_static(self) -> bool:
        return self.sandbox.discovery.needs_plain_sizes

    @contextlib.contextmanager
    def _until_restart(self) -> Iterator[None]:
        was_static = self._is_static()
        try:
            yield
        except TensorsFound:
            pass
        except TypeError as error:  # a size is a key
            if was_static or not re.search("unhashable.*SymInt", str(error)):
                raise
            self.sandbox.discovery.needs_plain_sizes = True

    def _example(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        with without_autograd():
            example = _standing_alone(tensor, self.moduli.get(path, 1))
        if self.sandbox.sees_autograd and isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(example, tensor.requires_grad)
        return example.requires_grad_(self.sandbox.sees_autograd and tensor.requires_grad)

    def _note_alignment_tests(self, program: ExportedProgram, paths: list[str]) -> bool:
        """Adds the program's tests of addresses to `moduli`.

        Returns whether there are new ones, which may have been given the wrong answer.
        """
        known = dict(self.moduli)
        storages = dict(zip(map(_storage_address, inputs_of(program)), paths, strict=True))
        for node in all_nodes(program.graph_module):
            if node.target is assert_address and (path := storages.get(_storage_address(node.args[0].meta["val"]))):
                self.moduli[path] = max(self.moduli.get(path, 1), node.args[3])
        return self.moduli != known

    def _run(self, seen: Circumstances, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self.sandbox.with_tensors(seen, fakes) as arguments:
            call = inspect.BoundArguments(self._call.signature, arguments)
            result = self._function(*call.args, **call.kwargs)
        outputs: list[torch.Tensor] = []
        self.results = results.Encoder(list(seen.tensors.values()), fakes, outputs, self._class_path).encode(result)
        for each in (*fakes, *filter(is_fake, outputs)):
            check_is_plain(each)
        if any(each.requires_grad and each.is_leaf and not each._is_view() for each in outputs):
            raise UncacheableError(
                explained("The function returns a tensor that it makes require grad.", "Do that outside of it.")
            )
        return outputs or [torch.empty(0, device="cpu")]  # a program without outputs cannot be saved

    def _class_path(self, cls: type) -> str:
        for path, each in self.sandbox.circumstances().classes.items():
            if each is cls:
                return path
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(name := f"{cls.__module__}:{cls.__qualname__}") is cls:
                return name
        cause = f"The function returns a {cls.__qualname__}, a class that a cached call could not find."
        raise UncacheableError(explained(cause, "Define it outside of the function."))


class _Forward(torch.nn.Module):
    def __init__(self, run: Callable[..., Any], seen: Circumstances) -> None:
        super().__init__()
        self._run = lambda fakes: run(seen, fakes)  # export must not find the tensors of `seen` among our attributes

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


def _standing_alone(tensor: torch.Tensor, modulus: int) -> torch.Tensor:
    """The same memory in a storage of its own: the next call's tensors may be views of anything, or of nothing."""
    if not tensor.numel():
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    offset = min(tensor.data_ptr() % modulus // tensor.element_size(), tensor.storage_offset())
    memory = tensor.untyped_storage()[(tensor.storage_offset() - offset) * tensor.element_size() :]
    return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())


def _contents(program: ExportedProgram) -> list[Any]:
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
