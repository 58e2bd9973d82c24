"""Dynamo traces a Function's backward right after its forward, so it reads Python state too early.

The reads are noted. If the traced code goes on to change one, the Function runs in eager. If the caller does, the
backward raises.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.misc import DeletedVariable

from ...compat.dynamo import type_of
from ...compat.workarounds.autograd_backward import attributes_of
from ...compat.workarounds.autograd_function import fake_of, refuse
from ...errors import UnsafeGradientError, explained
from ...runtime.backward_check import ATTRIBUTE, GLOBAL, ITEM, check_before_backward
from ...utils.patching import replace
from ..dynamo.restart import CallLocation, break_at, call_location
from ..dynamo.scope import is_in_scope
from ..guards.saved import by_import
from .state_reads import Read, is_from_outside, items_of, next_reads, next_tested, users_line_in


class _Noted(NamedTuple):
    location: CallLocation  # of `apply`
    line: str
    stored: list[VariableTracker]  # there, by the traced code


def patch_trace_backward_for_state(original_trace: Callable[..., Any]) -> Callable[..., Any]:
    def trace_backward_graph(variable: Any, tx: Any, ctx: Any, *args: Any) -> Any:
        if not is_in_scope():
            return original_trace(variable, tx, ctx, *args)
        location, step, lines, tested = call_location(tx), InstructionTranslatorBase.step, {}, []
        saved = dict(attributes_of(tx, ctx))

        def noting_step(frame: Any) -> Any:
            if frame.instruction_pointer is not None:
                lines.update(dict.fromkeys(next_reads(frame), users_line_in(frame)))
                tested.extend(next_tested(frame))
            return step(frame)

        with replace(InstructionTranslatorBase, "step", noting_step):
            traced = original_trace(variable, tx, ctx, *args)
        _check_context(saved, attributes_of(tx, ctx), tested)
        # By now the backward is done with the objects that it has made itself.
        note_reads(tx, {read: line for read, line in lines.items() if read.owner is not ctx}, location)
        return traced

    return trace_backward_graph


def note_reads(tx: Any, lines: dict[Read, str], location: CallLocation) -> None:
    for read, line in lines.items():
        _noted(tx.output).setdefault(read, _Noted(location, line, _stored(tx.output, read)))


def note_saved(tx: Any, tensors: list[Any], location: CallLocation, line: str) -> None:
    """Autograd checks the versions of saved tensors, but the graph that Dynamo makes of a Function does not."""
    fakes = (each for each in map(fake_of, tensors) if not each.is_inference())
    _saved(tx.output).extend((each, each._version, location, line) for each in fakes)


def _saved(output: Any) -> list[tuple[torch.Tensor, int, CallLocation, str]]:
    return vars(output).setdefault("triton_hop_saved_versions", [])


def _check_saved(output: Any) -> None:
    for fake, version, location, line in _saved(output):
        if fake._version != version:
            cause = "A tensor that an autograd.Function has saved for its backward is modified by an inplace operation."
            error = UnsafeGradientError(
                explained(cause, "Save a clone, or use the op that returns a new tensor.", line)
            )
            break_at(output.root_tx, location, error)


def _check_context(before: dict[str, Any], after: dict[str, Any], tested: list[Any]) -> None:
    """A backward may free what it has used, as by `ctx.buffer = None`, unless it asks whether it has done so."""
    for name, value in after.items():
        is_none = isinstance(value, ConstantVariable) and value.value is None
        is_asked = any(
            each == name if isinstance(each, str) else is_none and each is before.get(name) for each in tested
        )
        if not _is_same(value, before.get(name)) and (is_asked or not (is_none or isinstance(value, DeletedVariable))):
            refuse(f"sets `ctx.{name}` in its backward, for a second backward to find", "Use a local variable.")


def _is_same(one: Any, other: Any) -> bool:
    are_constants = isinstance(one, ConstantVariable) and isinstance(other, ConstantVariable)
    return one is other or (are_constants and repr(one.value) == repr(other.value))


def _noted(output: Any) -> dict[Read, _Noted]:
    return vars(output).setdefault("triton_hop_backward_reads", {})


def _stored(output: Any, read: Read) -> list[VariableTracker]:
    """The trackers that the traced code has put there."""
    stores = output.side_effects.store_attr_mutations
    if read.kind == GLOBAL:
        return [each[read.key] for each in stores.values() if read.key in each]
    if read.kind == ATTRIBUTE:
        owners = (each for each in stores if each is read.owner or vars(each).get("value") is type_of(read.owner))
        found = [stores[each][read.key] for each in owners if read.key in stores[each]]
        return found + _in_module(output, read)
    if read.kind != ITEM:
        items = items_of(read.owner)
        return [*(key.vt for key in items), *items.values()] if isinstance(items, dict) else list(items)
    return read.owner.items[read.key :][:1] if type_of(read.owner) is list else _entries(read.owner, read.key)


def _entries(mapping: Any, name: Any) -> list[VariableTracker]:
    entries = ((key.vt, each) for key, each in dict(items_of(mapping)).items())
    return [each for key, each in entries if key.is_python_constant() and key.as_python_constant() == name]


def _in_module(output: Any, read: Read) -> list[VariableTracker]:
    """A module keeps its tensors and submodules in dicts of its own."""
    if not isinstance(module := vars(read.owner).get("value"), torch.nn.Module):
        return []
    tracked = (output.side_effects.id_to_variable.get(id(each)) for each in (module._parameters, module._buffers))
    return [each for mapping in tracked if mapping is not None for each in _entries(mapping, read.key)]


def patch_compile_subgraph(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    def compile_subgraph(output: Any, *args: Any, **kwargs: Any) -> Any:
        _check_saved(output)
        noted = {} if output.export else _noted(output)
        for read, (location, line, stored) in noted.items():
            if list(map(id, _stored(output, read))) != list(map(id, stored)):
                cause = f"The backward of an autograd.Function reads state at {line} that is set after its forward."
                error = UnsafeGradientError(explained(cause, "Set it before `apply`. Or allow a graph break."))
                break_at(output.root_tx, location, error)
        if not noted:
            return original_compile(output, *args, **kwargs)
        effects = output.side_effects
        is_empty = effects.is_empty if not any(map(_is_from_outside, noted)) else lambda: False
        replay = _replay_then_check(effects.codegen_update_mutated, noted, _written_sources(output))
        with replace(effects, "is_empty", is_empty), replace(effects, "codegen_update_mutated", replay):
            return original_compile(output, *args, **kwargs)

    return compile_subgraph


def _is_from_outside(read: Read) -> bool:
    return read.kind == GLOBAL or is_from_outside(read.owner)


def _replay_then_check(
    replay: Callable[..., None], noted: dict[Read, _Noted], written: list[Any]
) -> Callable[..., None]:
    """Adds a call after the replay of side effects. Dynamo generates the code twice, and keeps the second."""
    passes: list[Any] = []
    outside, function = list(filter(_is_from_outside, noted)), check_before_backward

    def escaped() -> list[Read]:
        """Those from objects that the traced code has made and hands out."""
        return [read for read in noted if not _is_from_outside(read) and read.owner in passes[0].uses]

    def codegen_update_mutated(codegen: Any, *args: Any, **kwargs: Any) -> None:
        passes.append(codegen)
        has_outputs = passes[0].graph_outputs
        if not (has_outputs or written) or (codegen is not passes[0] and not (outside or escaped())):
            return replay(codegen, *args, **kwargs)
        codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
        codegen.append_output(
            codegen.create_load(codegen.graph_output_var) if has_outputs else codegen.create_load_const(())
        )
        codegen.foreach(written)
        codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(written)))
        for read in outside:  # before the replay, which may change the way to them
            is_global = read.kind == GLOBAL
            codegen(ConstantVariable.create(read.owner) if is_global else by_import(codegen.tx, read.owner.source))
        replay(codegen, *args, **kwargs)
        handed_out = escaped()
        codegen.foreach([read.owner for read in handed_out])
        reads = tuple((read.kind, read.key, noted[read].line) for read in (*outside, *handed_out))
        codegen.append_output(create_instruction("BUILD_LIST", arg=len(reads)))
        codegen.append_output(codegen.create_load_const_unchecked(reads))
        codegen.call_function(4, False)
        codegen.pop_top()

    return codegen_update_mutated


def _written_sources(output: Any) -> list[Any]:
    changed = filter(has_new_history, output.graph.find_nodes(op="placeholder"))
    return [node.meta["grapharg"].source for node in changed if "grapharg" in node.meta]


def has_new_history(placeholder: torch.fx.Node) -> bool:
    """Whether the graph has given this input one, as `total.add_(result)` does."""
    fake = placeholder.meta.get("example_value")
    return isinstance(fake, torch.Tensor) and fake.requires_grad and fake._version > 0
