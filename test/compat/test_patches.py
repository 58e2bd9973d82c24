"""A patch replaces one name. Where torch has stored the function elsewhere, the original still runs.

A new patch or a new torch fails here until each such place has been read, and has a row.
"""

import gc
import json
import pkgutil
import sys
import types

import pytest
import torch
from support import run_python

import torch_triton_hop as tth
from torch_triton_hop.compat import hooks, patches

# By the name under which the original is still held: why that changes no result.
HARMLESS = {
    "torch._dynamo.variables.tensor.TensorVariable.tp_methods": "`call_method` looks in it, and is patched too",
    **dict.fromkeys(
        ["torch._library.wrap_triton", "torch._library.triton.wrap_triton"],
        "only `fx_wrapper` needs PyTorch's own wrapper of a kernel",
    ),
    "torch.fx._compatibility._MARKED_WITH_COMPATIBILITY": "never called",
    **dict.fromkeys(
        [
            "torch._functorch.aot_autograd.compute_overlapping_inputs",
            "torch._functorch.aot_autograd.maybe_to_fresh_input",
        ],
        "imported, and never called",
    ),
    **dict.fromkeys(
        ["torch._functorch.aot_autograd.from_fun", "torch._functorch._aot_autograd.graph_capture_wrappers.from_fun"],
        "only the pass that traces nothing leaves a symbol unbound",
    ),
    "torch._inductor.fx_passes.slice_scatter_chunking.is_node_realized": "only the pass that re-inplaces must know",
    **{
        f"torch._higher_order_ops.{op}.materialize_as_graph": "only the partitioner's graphs hide the bases of views"
        for op in ("associative_scan", "base_hop", "cond", "map", "scan", "switch", "while_loop")
    },
    **dict.fromkeys(
        [
            "torch._dynamo.trace_rules.get_torch_obj_rule_map",
            "torch.fx.node._side_effectful_functions",
            *(
                f"torch.{module}._functorch_predispatch_functions"
                for module in ("_functorch.predispatch", "fx.experimental.proxy_tensor", "fx.node")
            ),
        ],
        "a graph holds the unpatched start and end of a vmap, and `_add_batch_dim_impl` is patched for that",
    ),
}


def named_values():
    """The globals of torch and Triton, and the attributes of their classes."""
    for prefix, module in list(sys.modules.items()):
        if prefix.partition(".")[0] in ("torch", "triton"):
            for name, value in list(vars(module).items()):
                yield f"{prefix}.{name}", value
                if issubclass(type(value), type) and vars(value).get("__module__") == prefix:
                    yield from ((f"{prefix}.{name}.{field}", each) for field, each in vars(value).items())


def parts_of(value):
    """What it holds by reference. A module or a class holds by name, and the plugin's own wrappers are meant to."""
    if type(value) is types.FunctionType:
        is_ours = value.__globals__.get("__name__", "").startswith(tth.__name__)
        return () if is_ours else (value.__closure__, value.__defaults__, value.__kwdefaults__)
    is_globals = type(value) is dict and "__spec__" in value
    is_namespace = is_globals or issubclass(type(value), type | types.ModuleType | types.FrameType)
    return () if is_namespace else gc.get_referents(value)


def holders_of(functions, named, depth=6):
    """The names that lead to one of the functions, other than those of their definitions."""
    holders, level = {}, {id(value): value for _, value in named}
    seen = dict(level)
    for _ in range(depth):
        parts = [(part, key) for key, value in level.items() for part in parts_of(value) if gc.is_tracked(part)]
        for part, key in parts:
            holders.setdefault(id(part), []).append(key)
        level = {id(part): part for part, _ in parts if id(part) not in seen}
        seen |= level
    leading = set(map(id, functions))
    for _ in range(depth):
        leading |= {holder for each in leading for holder in holders.get(each, ())}
    definitions = {f"{each.__module__}.{each.__qualname__}" for each in functions}
    return {name for name, value in named if id(value) in leading} - definitions


def print_holders():
    hooks.check_features()
    torch.compile(lambda x: x + 1 if x.shape[0] > 1 else x, backend="aot_eager", dynamic=True)(torch.ones(3))
    targets = (each.target for each in (*patches.SUPPORT, *patches.CAPTURE) if hooks.is_needed(each))
    originals = [each for each in map(pkgutil.resolve_name, targets) if type(each) is types.FunctionType]
    tth.install()
    print(json.dumps(sorted(holders_of(originals, list(named_values())))))


@pytest.mark.once
def test_every_other_reference_to_a_patched_function_is_harmless():
    """In a new process, since it depends on what has been imported and compiled."""
    found = set(json.loads(run_python(__file__)))
    assert "torch._higher_order_ops.base_hop.materialize_as_graph" in found
    assert found - HARMLESS.keys() == set()


def test_each_way_to_hold_a_function_is_found():
    def target():
        pass

    held = {
        "import": target,
        "table": {"name": [types.SimpleNamespace(handler=target)]},
        "default": lambda call=target: call(),
        "closure": lambda: target(),
        "method": types.MethodType(target, 1),
    }
    assert holders_of([target], [*held.items(), ("other", [len])]) == held.keys()


if __name__ == "__main__":
    print_holders()
