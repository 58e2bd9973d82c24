"""The result of a launch. On a GPU it is the compiled kernel, which a graph picks only when it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.utils._pytree as pytree
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker
from torch.fx import Proxy

from ...compat.dynamo import UnknownInteger, before_attribute_reads, reconstruct_call, type_of
from ...description.launch import Call, Launch
from ...errors import UnsupportedLaunchError, explained, located
from ...runtime.lazy_kernel import LazyKernel, kernel_of_launch
from ...runtime.triton_launch import choose_device
from ...runtime.tuning import can_time
from ...utils.user_code import users_line
from ..tuning.state import count_launches
from .restart import CallLocation, break_at


def _refusal() -> UnsupportedLaunchError:
    cause = "The code uses the compiled kernel that a launch returns, and a graph picks that only when it runs."
    return UnsupportedLaunchError(explained(cause, "Get it from `warmup` outside of this code, or allow a break."))


def _refuse() -> NoReturn:
    raise UnsupportedLaunchError(located(str(_refusal()), users_line()))


class UnknownKernel(LazyKernel):
    """What a launch returns if its kernel cannot be found and the graph may not break. Any use of it raises."""

    def __init__(self, location: CallLocation = ()) -> None:
        super().__init__(_refuse)
        object.__setattr__(self, "_place", location)

    def __repr__(self) -> str:
        return self.name if torch.compiler.is_dynamo_compiling() else "<the unknown kernel of a captured launch>"


# So that an exported function may return it.
pytree.register_pytree_node(
    UnknownKernel, lambda _: ([], None), lambda *_: UnknownKernel(), serialized_type_name="triton_hop.UnknownKernel"
)


def returns_kernel(launch: Launch) -> bool:
    """An interpreted launch returns None."""
    is_interpreted = not hasattr(launch.description.kernel.resolve(), "device_caches")
    tensors = (launch.operands[name] for name in launch.description.tensors)
    devices = ((each.node.meta["example_value"] if isinstance(each, Proxy) else each).device for each in tensors)
    return not is_interpreted and can_time(choose_device(devices))


class ResultVariable(UserDefinedObjectVariable):
    """If the traced code uses it, the launch runs in eager after all. So does one whose kernel could not be found."""

    _nonvar_fields = {"recipe", *UserDefinedObjectVariable._nonvar_fields}  # noqa: RUF012

    def __init__(self, value: UnknownKernel, recipe: Callable[[], Sequence[VariableTracker]], **kwargs: Any) -> None:
        super().__init__(value, **kwargs)
        self.recipe = recipe

    def reconstruct(self, codegen: Any) -> None:
        if not codegen.tx.export and (arguments := self.recipe()):
            return reconstruct_call(codegen, kernel_of_launch, *arguments)
        if not codegen.tx.one_graph:
            _break_at_launch(codegen.tx, self.value, "")
        return reconstruct_call(codegen, UnknownKernel)


def _break_at_launch(tx: Any, result: UnknownKernel, attribute: str) -> NoReturn:
    break_at(tx, result._place, _refusal())


before_attribute_reads(ResultVariable, _break_at_launch)


def track_result(tx: Any, kernel: Any, call: Call, launch: Launch, location: CallLocation) -> VariableTracker:
    if not returns_kernel(launch):
        return ConstantVariable.create(None)
    kwargs = {name: each for name, each in call.kwargs.items() if name not in ("grid", "warmup")}
    values, number = [*call.args, *kwargs.values()], count_launches(tx, kernel.value)
    is_outermost = tx.output.current_tracer is tx.output.root_tracer

    def recipe() -> list[VariableTracker]:
        """The arguments of `kernel_of_launch`, if they exist after the graph. So must an autotuner's `best_config`."""
        is_latest = count_launches(tx, kernel.value) == number
        can_be_found = is_outermost and is_latest and kernel.source and all(map(_outlives_graph, values))
        return [kernel, ConstantVariable.create(tuple(kwargs)), *values] if can_be_found else []

    return ResultVariable(UnknownKernel(location), recipe)


def _outlives_graph(value: Any) -> bool:
    is_fixed = type_of(value) is not list and value.is_python_constant() and value.source is not None
    return bool(
        value.is_tensor() or is_fixed or type_of(value) in (int, float, bool, str, type(None))
    ) and not isinstance(value, UnknownInteger)
