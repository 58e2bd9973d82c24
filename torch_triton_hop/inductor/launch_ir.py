"""A launch in Inductor's IR, and the code that it becomes."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
from sympy.logic.boolalg import BooleanAtom
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..compat.private import OrderedSet
from ..description.fusion import Fusion
from ..description.launch import Launch
from ..ops.flops import has_flops
from ..runtime.fusion import kernels
from ..runtime.launcher import call_site
from ..runtime.launcher.packing import Slot
from ..runtime.triton_launch import choose_device
from ..utils import events
from . import fx_wrapper
from .aoti import codegen as aoti
from .codegen import outermost, write_launch
from .debugging import identifier_of, print_operands
from .ordered_ir import OrderedKernel
from .reinplace.report import RemainingCopy, copies_around

_log = logging.getLogger(__name__)

_KEYED_SCALAR = call_site.SCALAR.upper()  # the launcher's key holds its whole value


def computed_constexprs(launch: Launch) -> list[str]:
    """The operands that are constexprs, and numbers from tensors. A bool is no `Expr`."""
    return [name for name, each in launch.constexprs().items() if isinstance(each, sympy.Expr) and each.free_symbols]


class TritonLaunch(OrderedKernel):
    """The IR node of a launch. `launch` holds realized tensors, and sympy expressions or plain numbers."""

    def __init__(
        self, launch: Launch, written: Iterable[ir.IRNode], copies: Iterable[RemainingCopy], is_ordered: bool = False
    ) -> None:
        self._copied_operands, self._fx_launch = list(copies), V.graph.current_node
        self.refusals: list[str] = []  # the verdict on each kernel beside it that it has not taken over
        self._fused_symbols = OrderedSet[sympy.Symbol]()
        self._set_launch(launch, Fusion(), {})
        tensors = [value for role, value in self.slots if role == call_site.TENSOR]
        # Inductor orders a node after the symbols that it uses, but does not look for them in a comparison.
        numbers = [symbol for role, value in self.slots if role != call_site.TENSOR for symbol in value.free_symbols]
        self.devices = {tensor.get_device() for tensor in tensors}
        layout = ir.NoneLayout(device=choose_device(tensor.get_device() for tensor in tensors))
        super().__init__(None, layout, tensors, tuple(numbers))
        self.register(written, is_ordered)
        self._offer_estimate(tensors)
        if not config.graph_partition and (reason := self.why_not_replayed()):
            V.graph.disable_cudagraphs_reason = reason

    def _set_launch(self, launch: Launch, fusion: Fusion, added: Mapping[str, Any]) -> None:
        self.launch, self.fusion, self.added = launch, fusion, added
        self.slots: list[tuple[str, Any]] = []  # the role and the value of each run-time operand
        self.template = self._template(launch.with_operands(added))

    def fuse(self, launch: Launch, fusion: Fusion, added: Mapping[str, Any], replaced: Sequence[ir.Operation]) -> None:
        """From now on it does the work of the `replaced` operations too. `added` are the fusion's operands."""
        self._set_launch(launch, fusion, added)
        for each in replaced:
            self.origins.update(each.get_origins())
            self._fused_symbols.update(each.get_free_symbol_uses())

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        own = super().get_free_symbol_uses(unbacked_only)
        return own if unbacked_only else own | self._fused_symbols

    def _offer_estimate(self, tensors: Sequence[ir.IRNode]) -> None:
        """The scheduler counts the FLOPs of the origin node, and takes the GPU's rate for the first output's dtype."""
        self.origin_node = self._fx_launch
        floats = [each.get_dtype() for each in tensors if each.get_dtype().is_floating_point]
        if floats:
            for output in self.get_outputs()[:1]:
                output.maybe_get_dtype = lambda: floats[0] if has_flops(self._fx_launch) else None

    def _template(self, launch: Launch) -> Launch:
        """The launch with a Slot for each value that is known only at run time. Fills `self.slots`."""
        roles = dict.fromkeys(computed_constexprs(launch), _KEYED_SCALAR)
        operands = {
            name: self._in_template(roles.get(name, call_site.SCALAR), each) for name, each in launch.operands.items()
        }
        offsets = {
            name: self._in_template(call_site.OFFSET, value) for name, value in launch.offsets.items() if value != 0
        }
        with_slots = dataclasses.replace(launch, operands=operands, offsets=offsets)
        return with_slots.map(lambda value: self._in_template(call_site.SIZE, value))

    def _in_template(self, role: str, value: Any) -> Any:
        """A plain constant, or a Slot. `role` is for a symbolic number."""
        if isinstance(value, sympy.Integer):
            return int(value)
        if isinstance(value, BooleanAtom):
            return bool(value)
        if isinstance(value, ir.IRNode):
            return self._slot(call_site.TENSOR, self.unwrap_storage_for_input(value))
        return self._slot(role, value) if isinstance(value, sympy.Basic) else value

    def _slot(self, role: str, value: Any) -> Slot:
        for index, (known_role, known) in enumerate(self.slots):
            if known_role == role and (known is value or (role != call_site.TENSOR and known == value)):
                return Slot(index)
        self.slots.append((role, value))
        return Slot(len(self.slots) - 1)

    def why_not_replayed(self) -> str | None:
        """Why it must stay out of CUDA graphs. One is recorded again for each new integer, but cannot take a float."""
        if (tuning := self.template.description.tuning) is not None and tuning.hooks_have_state:
            return "a Triton launch whose config has a hook with state"
        if not all(symbol.is_integer for symbol in self.constant_args):
            return "a Triton launch with a float that changes"
        return "a Triton launch with a number from a tensor" if free_unbacked_symbols(self.constant_args) else None

    def codegen(self, wrapper: Any) -> None:
        if events.is_listening() or _log.isEnabledFor(logging.INFO):  # finding the copies takes a pass over the graph
            copies = [*self._copied_operands, *copies_around(self._fx_launch)]
            events.emit(events.LaunchLowered(self.template.description, copies, self.refusals), _log)
        self.codegen_comment(wrapper, identifier_of(self.template))
        if V.graph.fx_wrapper:
            fx_wrapper.write_launch(wrapper, self.template, self.slots)
            return
        with print_operands(wrapper, self.template, self.slots):
            if V.graph.cpp_wrapper and V.graph.aot_mode:
                self._write_into_package(outermost(wrapper))
            else:
                name = f"launch_{identifier_of(self.template)}_{self.get_operation_name()}"
                write_launch(wrapper, name, self.template, self.fusion, self.slots, call_site.only_gpu(self.devices))

    def _write_into_package(self, wrapper: Any) -> None:
        verdicts = (events.fusion_verdict(rule.label, None) for rule in self.fusion.rules)
        events.log_fusions(_log, self.template.description, verdicts)
        for template in kernels.fused_launches(self.template, self.fusion) if self.fusion else [self.template]:
            aoti.write_launch(wrapper, template, self.slots)


def patch_should_partition(original_should_partition: Callable[..., str | None]) -> Callable[..., str | None]:
    def should_partition(scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> str | None:
        reason = original_should_partition(scheduler, node, *args, **kwargs)
        return node.node.why_not_replayed() if reason is None and isinstance(node.node, TritonLaunch) else reason

    return should_partition
