"""Each place where torch names its own ops, side table, tracker or IR node for a user's Triton kernel.

PyTorch does something there that it does not do for our ops. A row says what users get from it, and names the test that
our launches get the same. A new torch fails here until each new place has been read, and has a row.
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import ROOT

STOCK_NAMES = re.compile(
    r"triton_kernel_wrapper_(mutation|functional)|TritonKernelWrapper|kernel_side_table|TritonKernelVariable"
    r"|UserDefinedTritonKernel|user_kernel_\w*hop|user_defined_triton"
)
# PyTorch's own tests, and the files that define those ops, for Triton and for another language.
LEFT_OUT = re.compile(r"testing/|_higher_order_ops/(triton_kernel_wrap|cutedsl_kernel_wrap|user_kernel_hop)\.py")


class Row(NamedTuple):
    gives: str
    test: str
    places: dict[str, str]  # by file: functions and classes, or "<module>"


AUDIT = [
    Row("Dynamo captures a launch", "end_to_end/test_conformance.py::test_case", {
        "_dynamo/variables/builder.py": "VariableBuilder._wrap",
        "_dynamo/variables/functions.py": "DynamoTritonHOPifier.call_getitem DynamoTritonHOPifier.call_HOP",
    }),
    Row("Inductor generates a launch, and one with symbolic arguments", "end_to_end/test_conformance.py::test_case", {
        "_inductor/lowering.py": "triton_kernel_wrap_",
        "_inductor/ir.py": "UserDefinedTritonKernel.get_kernel_and_metadata UserDefinedTritonKernel.codegen "
                           "UserDefinedTritonKernel._codegen UserDefinedTritonKernel.get_free_symbol_uses",
        "_inductor/codegen/wrapper.py": "PythonWrapperCodegen.define_user_defined_triton_kernel",
    }),
    Row("Tracers and dispatch modes see a kernel in `wrap_triton`",
        "capture/test_wrap_triton.py::test_a_dispatch_mode_sees_a_wrapped_launch_if_it_takes_such_ops", {
        "_library/triton.py": "wrap_triton",
    }),
    Row("After `torch._dynamo.reset()`, a graph does not depend on earlier ones",
        "capture/test_graphs.py::test_text_does_not_depend_on_earlier_calls", {
        "_dynamo/__init__.py": "reset",
    }),
    Row("A saved function runs in another process",
        "caches/test_saved_functions.py::test_a_new_process_loads_what_is_unchanged_and_nothing_else", {
        "_dynamo/aot_compile_types.py": "BundledAOTAutogradSerializableCallable.serialize_compile_artifacts "
                                        "BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts",
    }),
    Row("A repro script holds its kernels",
        "diagnostics/test_repros.py::test_scripts_hold_their_kernels_which_can_be_edited", {
        "_dynamo/repro/after_aot.py": "generate_compiler_repro_string",
    }),
    Row("An exported program can be saved",
        "export/test_export.py::test_another_process_loads_the_program_or_says_what_is_wrong", {
        "_export/serde/serialize.py": "get_triton_kernel_and_cache_entry GraphModuleSerializer.handle_call_function "
                                      "GraphModuleDeserializer.deserialize_node",
    }),
    Row("Inductor's cache misses once a kernel is edited",
        "caches/test_caches.py::test_new_processes_reuse_all_that_has_not_changed", {
        "_inductor/codecache.py": "FxGraphCachePickler.__init__ FxGraphHashDetails.__init__ compiled_fx_graph_hash",
        "_inductor/codegen/wrapper.py": "user_defined_triton_kernel_transitive_closure_source_code",
    }),
    Row("AOTAutograd's cache is not stale for a `triton_op`. Stock's also hits; we leave that to Inductor's.",
        "caches/test_saved_functions.py::test_a_triton_op_is_never_stale_and_inductors_cache_serves_it", {
        "_functorch/_aot_autograd/autograd_cache.py": "AOTAutogradCacheDetails.get_triton_source_codes_from_gm",
    }),
    Row("Compiling in a subprocess does not fail",
        "inductor/test_compile_modes.py::test_launches_on_values_and_in_place_stay_here", {
        "_inductor/compile_fx_ext.py": "_graph_contains_triton_kernel_wrappers _graph_contains_user_kernel_wrappers",
    }),
    Row("A FLOP formula counts", "ops/test_flops.py::test_an_eager_launch_counts_once_and_runs", {
        "utils/flop_counter.py": "_FlopCounterMode._handle_higher_order_ops",
    }),
    Row("A memory budget weighs a launch", "ops/test_flops.py::test_a_memory_budget_recomputes_the_cheaper_launch", {
        "_functorch/partitioners.py": "is_non_builtin_to_include",
    }),
    Row("The partitioner knows that a launch's result is in memory",
        "ops/test_gradients.py::test_a_launchs_result_is_saved_rather_than_what_is_computed_from_it", {
        "_functorch/partitioners.py": "solve_min_cut",
    }),
    Row("Equal buffers of the forward and the backward stay apart",
        "ops/test_gradients.py::test_zeros_for_a_backward_launch_are_not_saved", {
        "_functorch/compile_utils.py": "fx_graph_cse",
    }),
    Row("Events order launches on several streams", "ops/test_in_place.py::test_events_order_launches_on_two_streams", {
        "_functorch/_aot_autograd/streams.py": "_expand_dict_returning_deps",
    }),
    Row("A launch on weights is not folded",
        "inductor/test_passes.py::test_folding_a_program_keeps_a_launch_on_weights", {
        "_export/passes/constant_folding.py": "ConstantFolder.run_node",
        "_inductor/constant_folding.py": "ConstantFolder.run_node",
    }),
    Row("Sorting a graph moves nothing past a launch",
        "inductor/test_passes.py::test_a_pass_that_sorts_nodes_keeps_reads_on_their_side_of_a_launch", {
        "fx/passes/canonicalize.py": "_is_safe_to_reorder",
    }),
    Row("Batching matmuls keeps a kernel's strides",
        "inductor/test_passes.py::test_batched_matmuls_keep_their_strides", {
        "_inductor/fx_passes/group_batch_fusion.py": "BatchLinearLHSFusion._consumes_multiple_aliases",
    }),
    Row("Removing a copy does not merge what a launch writes",
        "inductor/test_passes.py::test_tensors_that_inductor_would_merge", {
        "_inductor/fx_passes/post_grad.py": "_depends_on_storage_offset _reinplaced_writes _has_writing_op",
        "_inductor/fx_utils.py": "get_mutated_input_nodes",
    }),
    Row("A kernel gets eager's strides, without padding", "ops/test_aliasing.py::test_kernel_sees_eagers_strides", {
        "fx/experimental/proxy_tensor.py": "_should_save_eager_input_vals",
        "_inductor/fx_passes/post_grad.py": "_propagate_triton_eager_input_vals",
        "_inductor/graph.py": "mark_nodes_dislike_padding GraphLowering.run_node GraphLowering.propagate_mutation",
        "_inductor/lowering.py": "_written_args",
        "_inductor/pattern_matcher.py": "Match.replace_by_example",
    }),
    Row("A launch writes in place", "inductor/test_copies.py::test_chain_of_in_place_launches", {
        "_inductor/fx_passes/post_grad.py": "post_grad_passes decompose_triton_kernel_wrapper_functional "
                                            "decompose_user_kernel_wrapper_functional",
        "_inductor/fx_passes/reinplace.py": "<module> reinplace_inplaceable_ops_core",
    }),
    Row("A launch takes a dtype that Inductor cannot compute with",
        "inductor/test_passes.py::test_a_base_of_a_dtype_that_inductor_cannot_compute_with", {
        "_inductor/lowering.py": "fallback_node_due_to_unsupported_type",
    }),
    Row("`mode='lite'` copies no written input", "inductor/test_lite.py::test_a_written_input_is_not_copied", {
        "_inductor/compile_fx.py": "_recursive_post_grad_passes",
        "_inductor/utils.py": "should_fallback_by_default",
    }),
    Row("`fx_wrapper` holds a launch", "inductor/test_fx_wrapper.py::test_every_kind_of_operand_with_dynamic_shapes", {
        "_inductor/codegen/wrapper_fxir.py": "TritonKernel FxConverter._generate_triton_call",
    }),
    Row("A package is tuned on real inputs, which stay as they are",
        "inductor/test_packages.py::test_tuning_applies_hooks_checks_pruning_and_spares_the_examples", {
        "_inductor/graph.py": "GraphLowering.extract_autotune_inputs GraphLowering.codegen_with_cpp_wrapper",
    }),
    Row("On request, a launch skips Triton's launcher", "runtime/test_launcher.py::test_every_kind_of_parameter", {
        "_inductor/config.py": "static_launch_user_defined_triton_kernels",
        "_inductor/async_compile.py": "AsyncCompile.triton",
        "_inductor/runtime/triton_heuristics.py": "StaticTritonCompileResult.can_statically_launch",
    }),
    Row("On request, a unary op is fused into a kernel's store",
        "inductor/fusion/test_epilogues.py::test_the_launch_is_all_that_is_left", {
        "_inductor/config.py": "epilogue_fusion_user_defined_triton_kernel",
        "_inductor/codegen/triton.py": "FusedUserDefinedTritonKernel.__init__",
        "_inductor/ir.py": "UserDefinedTritonKernel.can_fuse_epilogue UserDefinedTritonKernel.get_read_writes",
        "_inductor/scheduler.py": "ExternKernelSchedulerNode.__init__ ExternKernelSchedulerNode.get_ranges "
                                  "FusedExternTritonKernelSchedulerNode.__init__ "
                                  "FusedExternTritonKernelSchedulerNode.codegen "
                                  "FusedExternTritonKernelSchedulerNode.epilogue_fuse Scheduler.unfusable_node "
                                  "Scheduler.can_fuse Scheduler._can_fuse Scheduler.score_fusion_memory "
                                  "Scheduler.fusable_stardep_write_and_read_on_empty_tensor BaseScheduling.fuse",
    }),
]  # fmt: skip


def names_stock(statement):
    """In code, and in a string that is one word, but not in a comment or a docstring."""
    words = (getattr(node, field, None) for node in ast.walk(statement) for field in ("id", "attr", "value"))
    return any(isinstance(word, str) and " " not in word and STOCK_NAMES.search(word) for word in words)


def places_in(statements, owner=None):
    for each in statements:
        if isinstance(each, ast.ClassDef):
            yield from places_in(each.body, each.name)
        elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from [f"{owner}.{each.name}" if owner else each.name] * names_stock(each)
        elif names_stock(each):
            assigned = ast.unparse(each).partition("=")[0].partition(":")[0].strip()
            yield owner or (assigned if STOCK_NAMES.search(assigned) else "<module>")


def find_places(root):
    files = {str(path.relative_to(root)): path for path in root.rglob("*.py")}
    sources = {name: path.read_text(errors="replace") for name, path in files.items() if not LEFT_OUT.match(name)}
    naming = {name: source for name, source in sources.items() if STOCK_NAMES.search(source)}
    return {(name, place) for name, source in naming.items() for place in places_in(ast.parse(source).body)}


def test_every_place_in_torch_has_a_row():
    found = find_places(Path(torch.__file__).parent)
    audited = {(file, place) for row in AUDIT for file, places in row.places.items() for place in places.split()}
    assert ("_library/triton.py", "wrap_triton") in found
    assert found - audited == set()


def test_a_new_place_is_found(tmp_path):
    (tmp_path / "new.py").write_text(
        'def told():\n    "About the UserDefinedTritonKernel."\n'
        "class Pass:\n    def run(self, node):\n        return node.target is hops.triton_kernel_wrapper_mutation\n"
    )
    assert find_places(tmp_path) == {("new.py", "Pass.run")}


@pytest.mark.parametrize("test", sorted({row.test for row in AUDIT}))
def test_the_test_of_a_row_exists(test):
    file, _, name = test.partition("::")
    assert f"\ndef {name}(" in (ROOT / "test" / file).read_text()
