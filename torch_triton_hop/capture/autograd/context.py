"""Splits the `ctx` of a traced forward into the operands of an op, and a function that makes it again from those."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import SymNodeVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import DeletedVariable
from torch._dynamo.variables.tensor import UnspecializedPythonVariable

from ...compat.dynamo import break_graph, get_attribute, get_items, type_of
from ...compat.workarounds.autograd_backward import attributes_of
from ...compat.workarounds.autograd_function import fake_of
from ...errors import UnsafeGradientError, explained
from ...ops.eager_backward import Builder, Operands
from ...runtime.backward_check import ATTRIBUTE, CONTENTS
from ..dynamo.random_numbers import WORD, halves_of, is_drawn, random_number
from ..guards.data import reader_of
from .state_reads import Read, is_from_outside

_BY_VALUE = (int, float, str, bytes, type(None), torch.dtype, torch.device, slice, range, tuple)


class ContextOperands:
    def __init__(self, tx: Any, args: Sequence[Any], result: VariableTracker) -> None:
        self._tx, self._args = tx, args
        self._public: list[Any] = []  # what the caller of `apply` can reach
        VariableTracker.visit(self._public.append, (*args, result))
        self._tensors: list[torch.fx.Proxy] = []
        self._numbers: list[torch.fx.Proxy] = []
        self._added: dict[int, tuple[VariableTracker, Builder]] = {}
        self._open: list[VariableTracker] = []
        self.reads: list[Read] = []  # of the objects that are copied, and so must not change before the backward

    def proxies(self) -> tuple[list[torch.fx.Proxy], list[torch.fx.Proxy]]:
        return self._tensors, self._numbers

    def add_context(self, ctx: Any) -> Builder:
        own = {name: get_attribute(self._tx, ctx, name) for name in ("saved_tensors", "needs_input_grad")}
        return self._add_attributes({**attributes_of(self._tx, ctx), **own})

    def add(self, variable: Any) -> Builder:
        """What `ctx` holds twice is made once. A gradient has the fake tensor of its output, but is another tensor."""
        variable = variable.realize()
        key = id(fake_of(variable) if variable.is_tensor() and not self._is_gradient(variable) else variable)
        if key not in self._added:
            self._added[key] = variable, _once(self._add_new(variable, type_of(variable)))
        return self._added[key][1]

    def _is_gradient(self, tensor: Any) -> bool:
        return tensor.as_proxy().tracer is self._tx.output.current_tracer

    def _add_new(self, variable: Any, kind: type) -> Builder:
        if any(variable is each for each in self._open):
            _refuse("an object that holds itself")
        if type(variable) is UnspecializedPythonVariable:
            return self._add_random_number(variable)
        if variable.is_tensor():
            return self._add_tensor(variable, kind)
        if isinstance(variable, SymNodeVariable):
            return self._add_number(variable, kind)
        if is_from_outside(variable) and not issubclass(kind, _BY_VALUE):
            return self._add_outside(variable)
        self._open.append(variable)
        builder = self._add_made(variable, kind)
        self._open.pop()
        return builder

    def _add_tensor(self, variable: Any, kind: type) -> Builder:
        fake, index = fake_of(variable), len(self._tensors)
        if kind not in (torch.Tensor, torch.nn.Parameter) or fake.layout is not torch.strided or fake.is_nested:
            _refuse("a tensor that is not plain and dense")
        is_argument = any(each.is_tensor() and fake_of(each) is fake for each in self._args)
        is_gradient = self._is_gradient(variable)
        if fake.grad_fn is not None and not (is_argument or is_gradient or fake._is_view()):
            _refuse("a tensor with a history of its own")
        requires_grad = (variable.requires_grad or fake.requires_grad) and not is_gradient
        self._tensors.append(variable.as_proxy())
        is_public = any(each.is_realized() and each.is_tensor() and fake_of(each) is fake for each in self._public)
        is_input = variable.source is not None
        is_held = is_public or is_argument or is_gradient or is_input

        def build(operands: Operands) -> torch.Tensor:
            made = operands.tensors[index]
            # A parameter comes as itself, with its `.grad` and its other attributes.
            if not (is_input and made.is_leaf and made.requires_grad == requires_grad):
                made = made.detach().requires_grad_(requires_grad)
            operands.held.extend([made] if is_held else [])
            return made

        return build

    def _add_number(self, variable: Any, kind: type) -> Builder:
        index, proxy = len(self._numbers), variable.as_proxy()
        if kind is bool:
            node = self._tx.output.create_proxy("call_function", torch.sym_ite, (proxy, 1, 0), {})
            proxy = wrap_fx_proxy(self._tx, node).as_proxy()
        self._numbers.append(proxy)
        return lambda operands: kind(operands.numbers[index])

    def _add_random_number(self, holder: Any) -> Builder:
        if (kind := type(holder.raw_value)) not in (int, bool) or not is_drawn(holder):
            return self.add(random_number(self._tx, holder))
        high, low = map(self.add, halves_of(self._tx, holder))  # an op's integers have only 64 bits
        return lambda operands: kind(high(operands) * WORD + low(operands))

    def _add_outside(self, variable: Any) -> Builder:
        """The backward gets the object itself, as it does in eager."""
        root = self._tx.output.root_tx
        value = reader_of(variable.source, self._tx.output.global_scope)(root.f_locals)
        if isinstance(value, types.MethodType):  # a new one for each read
            owner = self.add(get_attribute(self._tx, variable, "__self__"))
            function = value.__func__
            return lambda operands: types.MethodType(function, owner(operands))
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        if not isinstance(value, torch.nn.Module):
            return _constant(value)
        # A graph must not keep a model alive. The check of a read holds it from each forward to its backward.
        self.reads.append(Read(ATTRIBUTE, variable, "__class__"))
        module = weakref.ref(value)
        return lambda _: module()

    def _add_made(self, variable: Any, kind: Any) -> Builder:
        if kind in (list, dict):
            self.reads.append(Read(CONTENTS, variable))
        if kind is dict:
            pairs = get_attribute(self._tx, variable, "items").call_function(self._tx, [], {})
            return self._add_items(dict, get_items(self._tx, pairs))
        if kind is list or issubclass(kind, tuple):
            return self._add_items(getattr(kind, "_make", kind), get_items(self._tx, variable))
        if isinstance(variable, UserDefinedObjectVariable) and "New" in type(variable.mutation_type).__name__:
            return self._add_object(variable, kind)
        if kind is set or not variable.is_python_constant():
            _refuse(f"a {kind.__qualname__}")
        return _constant(variable.as_python_constant())

    def _add_items(self, make: Callable[[Any], Any], items: list[VariableTracker]) -> Builder:
        builders = list(map(self.add, items))

        def build(operands: Operands) -> Any:
            made = make([each(operands) for each in builders])
            operands.copies.extend([made] if make in (list, dict) else [])
            return made

        return build

    def _add_attributes(self, attributes: dict[str, Any]) -> Builder:
        builders = {name: self.add(each) for name, each in attributes.items() if not isinstance(each, DeletedVariable)}
        return lambda operands: {name: each(operands) for name, each in builders.items()}

    def _add_object(self, variable: Any, kind: Any) -> Builder:
        if kind.__new__ not in (object.__new__, types.SimpleNamespace.__new__) or issubclass(kind, torch.nn.Module):
            _refuse(f"a {kind.__qualname__}")
        attributes = attributes_of(self._tx, variable)
        self.reads += [Read(ATTRIBUTE, variable, name) for name in attributes]
        builder = self._add_attributes(attributes)

        def build(operands: Operands) -> Any:
            made = kind.__new__(kind)
            for name, value in builder(operands).items():
                object.__setattr__(made, name, value)
            operands.copies.append(getattr(made, "__dict__", {}))
            return made

        return build


def _once(builder: Builder) -> Builder:
    def build(operands: Operands) -> Any:
        if builder not in operands.made:
            operands.made[builder] = builder(operands)
        return operands.made[builder]

    return build


def _constant(value: Any) -> Builder:
    return lambda _: value


def _refuse(what: str) -> NoReturn:
    cause = f"The backward of an autograd.Function depends on data, and a graph cannot pass it {what}."
    break_graph(
        UnsafeGradientError(explained(cause, "Keep tensors and plain values in `ctx`, or allow a graph break."))
    )
