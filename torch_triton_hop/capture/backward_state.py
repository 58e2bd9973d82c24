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

from ..compat.autograd_backward import attributes_of
from ..compat.autograd_functions import refuse
from ..compat.dynamo import type_of
from ..errors import UnsafeGradientError, explained
from ..patching import replace
from ..runtime.backward_state import ATTRIBUTE, CONTENTS, GLOBAL, watch_until_backward
from .late_breaks import Place, break_at, place_of
from .scope import is_in_scope
from .state_reads import Read, next_reads, next_tested, users_line_in


class _Noted(NamedTuple):
    place: Place  # of `apply`
    line: str
    stored: list[VariableTracker]  # there, by the traced code


def noting_reads(original_trace: Callable[..., Any]) -> Callable[..., Any]:
    def trace_backward_graph(variable: Any, tx: Any, ctx: Any, *args: Any) -> Any:
        if not is_in_scope():
            return original_trace(variable, tx, ctx, *args)
        place, step, lines, tested = place_of(tx), InstructionTranslatorBase.step, {}, []
        saved = dict(attributes_of(tx, ctx))

        def noting_step(frame: Any) -> Any:
            lines.update(dict.fromkeys(next_reads(frame), users_line_in(frame)))
            tested.extend(next_tested(frame))
            if not {"getattr", "hasattr"}.isdisjoint(frame.f_code.co_names):
                tested.extend(saved.values())
            return step(frame)

        with replace(InstructionTranslatorBase, "step", noting_step):
            traced = original_trace(variable, tx, ctx, *args)
        _check_context(saved, attributes_of(tx, ctx), set(map(id, tested)))
        for read, line in lines.items():  # by now the backward is done with the objects that it has made itself
            if read.owner is not ctx:
                _noted(tx.output).setdefault(read, _Noted(place, line, _stored(tx.output, read)))
        return traced

    return trace_backward_graph


def _check_context(before: dict[str, Any], after: dict[str, Any], tested: set[int]) -> None:
    """A backward may free what it has used, as by `ctx.buffer = None`, unless it asks whether it has done so."""
    for name, value in after.items():
        is_freed = isinstance(value, DeletedVariable) or (isinstance(value, ConstantVariable) and value.value is None)
        if value is not before.get(name) and (not is_freed or id(before.get(name)) in tested):
            refuse(f"sets `ctx.{name}` in its backward, for a second backward to find", "Use a local variable.")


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
    if read.kind == CONTENTS:
        items = _items(read.owner)
        return [*(key.vt for key in items), *items.values()] if isinstance(items, dict) else list(items)
    return read.owner.items[read.key :][:1] if type_of(read.owner) is list else _entries(read.owner, read.key)


def _items(container: Any) -> Any:
    return vars(vars(container).get("_dict_vt") or vars(container).get("_base_vt") or container).get("items", {})


def _entries(mapping: Any, name: Any) -> list[VariableTracker]:
    return [each for key, each in _items(mapping).items() if vars(key.vt).get("value") == name]


def _in_module(output: Any, read: Read) -> list[VariableTracker]:
    """A module keeps its tensors and submodules in dicts of its own."""
    if not isinstance(module := vars(read.owner).get("value"), torch.nn.Module):
        return []
    tracked = (output.side_effects.id_to_variable.get(id(each)) for each in (module._parameters, module._buffers))
    return [each for mapping in tracked if mapping is not None for each in _entries(mapping, read.key)]


def watching_reads(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    def compile_subgraph(output: Any, *args: Any, **kwargs: Any) -> Any:
        noted = {} if output.export else _noted(output)
        for read, (place, line, stored) in noted.items():
            if list(map(id, _stored(output, read))) != list(map(id, stored)):
                cause = f"The backward of an autograd.Function reads state at {line} that is set after its forward."
                error = UnsafeGradientError(explained(cause, "Set it before `apply`. Or allow a graph break."))
                break_at(output.root_tx, place, error)
        if not (watched := {read: each for read, each in noted.items() if _is_from_outside(read)}):
            return original_compile(output, *args, **kwargs)
        effects = output.side_effects
        replay = _then_watching(effects.codegen_update_mutated, watched, _written_inputs(output))
        with replace(effects, "is_empty", lambda: False), replace(effects, "codegen_update_mutated", replay):
            return original_compile(output, *args, **kwargs)

    return compile_subgraph


def _is_from_outside(read: Read) -> bool:
    return read.kind == GLOBAL or (
        read.owner.source is not None and "New" not in type(read.owner.mutation_type).__name__
    )


def _then_watching(replay: Callable[..., None], watched: dict[Read, _Noted], written: list[Any]) -> Callable[..., None]:
    """Adds a call after the replay of side effects. Dynamo generates the code twice, and keeps the second."""
    passes = []

    def codegen_update_mutated(codegen: Any, *args: Any, **kwargs: Any) -> None:
        passes.append(codegen)
        if not passes[0].graph_outputs and not written:
            return replay(codegen, *args, **kwargs)
        function = watch_until_backward
        codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
        for read in watched:  # before the replay, which may change the way to them
            codegen(ConstantVariable.create(read.owner) if read.kind == GLOBAL else read.owner.source)
        codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(watched)))
        codegen.append_output(
            codegen.create_load_const(tuple((read.kind, read.key, each.line) for read, each in watched.items()))
        )
        has_outputs = passes[0].graph_outputs
        codegen.append_output(
            codegen.create_load(codegen.graph_output_var) if has_outputs else codegen.create_load_const(())
        )
        codegen.foreach(written)
        replay(codegen, *args, **kwargs)
        codegen.call_function(3 + len(written), False)
        codegen.pop_top()

    return codegen_update_mutated


def _written_inputs(output: Any) -> list[Any]:
    """The sources of the inputs that the graph has given a history, as `total.add_(result)` does."""
    inputs = ((node, node.meta.get("example_value")) for node in output.graph.find_nodes(op="placeholder"))
    changed = (node for node, fake in inputs if isinstance(fake, torch.Tensor) and fake.requires_grad and fake._version)
    return [node.meta["grapharg"].source for node in changed if "grapharg" in node.meta]
