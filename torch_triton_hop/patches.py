"""The table of everything that the plugin changes in torch and Triton.

Each target has our functions, innermost first, that take the original and return its replacement. Ours are named, not
imported, because importing them needs the very hooks that are checked first.
"""

# These make the capture ours. `backend="triton_hop"` has them in effect only while it compiles a frame. So
# nothing that traced code can see belongs here: Dynamo would guard on it, and compile again on every call.
CAPTURE = {
    "torch._higher_order_ops.triton_kernel_wrap:TraceableTritonKernelWrapper": "capture.nonstrict.tracer:without_wrapper",
    "torch._subclasses.fake_tensor:FakeTensor.data_ptr": "capture.nonstrict.data_ptr:following_fake_tensors",
    "torch._subclasses.functional_tensor:FunctionalTensor.data_ptr": "capture.nonstrict.data_ptr:following_fake_tensors",
    "torch.fx.experimental.proxy_tensor:TorchFunctionMetadataMode.__torch_function__": (
        "capture.nonstrict.data_ptr:following_traced_tensors"
    ),
    "torch._dynamo.convert_frame:has_tensor_in_frame": "capture.dynamo.variables:seeing_hidden_tensors",
    "torch._dynamo.variables.builder:VariableBuilder._wrap": (
        "capture.dynamo.variables:tracking_inputs capture.dynamo.device_queries:tracking_queries"
    ),
    "torch._dynamo.variables.builtin:BuiltinVariable._make_handler": (
        "capture.dynamo.data_ptr:computing_with_addresses"
    ),
    "torch._dynamo.variables.builtin:BuiltinVariable._comparison_with_symnode": (
        "capture.guards.export_sizes:noting_dynamos_comparisons"
    ),
    "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode.__sym_dispatch__": (
        "capture.guards.export_sizes:noting_traced_comparisons"
    ),
    "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function": (
        "capture.dynamo.address_tables:building_tables"
    ),
    "torch._dynamo.variables.tensor:TensorVariable.method___setitem__": "capture.dynamo.address_tables:filling_tables",
    "torch._dynamo.variables.higher_order_ops:TorchHigherOrderOperatorVariable.make": (
        "capture.dynamo.hop_variable:tracking_operators"
    ),
    "torch._dynamo.variables.higher_order_ops:ScanHigherOrderVariable._call_function": (
        "capture.autograd.loop_carries:tracking_carried_gradients"
    ),
    "torch._dynamo.variables.higher_order_ops:WhileLoopHigherOrderVariable._call_function": (
        "capture.autograd.loop_carries:tracking_carried_gradients"
    ),
    "torch._dynamo.side_effects:SideEffects.get_variable_cls": "capture.dynamo.variables:tracking_new_objects",
    "torch._dynamo.variables.tensor:DataPtrVariable": "capture.dynamo.variables:tracking_addresses",
    "torch._dynamo.symbolic_convert:InstructionTranslator.run": "capture.dynamo.variables:retrying_with_our_addresses",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.inline_user_function_return": (
        "capture.dynamo.calls:intercepting_calls capture.trace_through.guarded_calls:calling_lookups capture.trace_through.disable:revealing_methods"
        " compat.workarounds.autograd_function:checking_results"
    ),
    "torch._dynamo.variables.functions:SkipFunctionVariable.call_function": "capture.trace_through.disable:revealing_functions",
    "torch._dynamo.variables.functions:WrapperUserFunctionVariable.call_function": (
        "capture.trace_through.guarded_calls:calling_cached_functions"
    ),
    "torch._dynamo.variables.higher_order_ops:collect_intermediate_outputs": (
        "compat.workarounds.autograd_function:keeping_outputs_apart"
    ),
    "torch._dynamo.variables.higher_order_ops:overwrite_tensor_vt_proxy": "compat.workarounds.autograd_function:taking_results",
    "torch._dynamo.symbolic_convert:livevars_analysis": "capture.dynamo.variables:keeping_locals",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler": "capture.dynamo.output_graph:preparing_for_backend",
    "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn": "capture.dynamo.ddp:splitting_around_launches",
    "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars": "ops.symfloat:keeping_floats_symbolic",
    "torch._subclasses.functional_tensor:FunctionalTensor.__new__": "ops.bases:noting_bases",
    "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.trace_forward_graph": (
        "compat.workarounds.autograd_function:refusing_what_is_miswired"
    ),
    "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph": (
        "compat.workarounds.autograd_backward:checking_backward capture.autograd.backward_state:noting_reads"
    ),
    "torch._dynamo.output_graph:OutputGraph.subtracer": "compat.workarounds.autograd_function:refusing_breaks_in_control_flow",
    "torch._dynamo.output_graph:OutputGraph.compile_subgraph": "capture.autograd.backward_state:watching_reads",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply": "compat.workarounds.autograd_function:checking_apply",
    "torch._dynamo.backends.common:AotAutograd.__call__": (
        "compat.workarounds.autograd_views:hiding_views ops.in_place.planning:planning_compiled_graphs"
        " capture.guards.cudagraph_inputs:guarding_copied_inputs"
    ),
    "torch.export._trace:_export_to_aten_ir": "ops.in_place.planning:planning_exported_graphs",
    "torch._functorch._aot_autograd.runtime_wrappers:compute_overlapping_inputs": (
        "ops.in_place.planning:leaving_inputs_apart"
    ),
    "torch._functorch._aot_autograd.graph_capture_wrappers:maybe_to_fresh_input": (
        "ops.in_place.functionalize:noting_copied_inputs"
    ),
    "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__": (
        "ops.in_place.functionalize:writing_in_place"
    ),
    "torch._functorch._aot_autograd.graph_capture:_create_graph": "ops.in_place.ordering:ordering_traced_graphs",
    "torch._functorch.partitioners:choose_saved_values_set": "ops.in_place.partitioning:correcting_saved_values",
    "torch._higher_order_ops.partitioner:materialize_as_graph": "ops.functionalize:functionalizing_loop_bodies",
    "torch._dynamo.variables.misc:AutogradFunctionContextVariable.call_method": (
        "compat.workarounds.autograd_function:marking_real_contexts"
    ),
    "torch._dynamo._trace_wrapped_higher_order_op:autograd_function_backward_rewritten": (
        "compat.workarounds.autograd_function:allowing_no_gradient"
    ),
    "torch._dynamo.variables.dicts:ConstDictVariable.getitem_const_raise_exception_if_absent": (
        "compat.workarounds.dynamo:guarding_absent_keys"
    ),
    "torch._dynamo.variables.tensor:SymNodeVariable.call_obj_hasattr": "compat.workarounds.dynamo:answering_hasattr",
    "torch._dynamo.variables.tensor:TensorVariable.call_method": (
        "compat.workarounds.dynamo:answering_is_inference compat.workarounds.dynamo:answering_fixed_strides"
        " capture.guards.export_strides:noting_queries"
    ),
}

# The wrappers from these modules work around Dynamo. They act only on functions that have to do with Triton.
WORKAROUNDS = ("compat.workarounds.autograd_", "compat.workarounds.dynamo:")

# These serve the graphs that we have captured, which may be compiled or run long afterwards, and launches at a break.
SUPPORT = {
    "triton.runtime.jit:JITFunction.run": "runtime.no_gpu:interpreting_without_gpu capture.nonstrict.tracer:recording_when_traced",
    "triton.runtime.jit:JITFunction._do_compile": "parallel.compiler:taking_what_is_ready",
    "triton.runtime.interpreter:InterpretedFunction.run": (
        "runtime.subclasses:refusing_wrappers capture.nonstrict.tracer:recording_when_traced"
    ),
    "triton.runtime.autotuner:Autotuner.run": "capture.nonstrict.tracer:recording_when_traced",
    "triton.tools.tensor_descriptor:TensorDescriptor.__post_init__": "capture.nonstrict.tracer:checking_when_traced",
    "triton.experimental.gluon.nvidia.hopper:TensorDescriptor.__post_init__": "capture.nonstrict.tracer:checking_when_traced",
    "triton.runtime.autotuner:Autotuner._bench": "runtime.no_gpu:choosing_without_gpu",
    "triton.runtime.autotuner:Autotuner.check_disk_cache": "runtime.no_gpu:caching_only_timings",
    "torch._dynamo.compiled_autograd:AutogradCompilerInstance.end_capture": (
        "runtime.backward_check:checking_before_compiled_backward"
    ),
    "torch.fx.node:Node.is_impure": "ops.in_place.subgraphs:seeing_launches_in_subgraphs",
    "torch._inductor.fx_passes.joint_graph:remove_no_ops": "inductor.reinplace.keep_clones:keeping_arithmetic",
    "torch._inductor.fx_passes.post_grad:remove_noop_ops": "inductor.reinplace.keep_clones:keeping_copies",
    "torch._inductor.fx_passes.reinplace:is_node_realized": "inductor.reinplace.keep_clones:realized_by_launches",
    "torch._inductor.compile_fx:post_grad_passes": "inductor.reinplace.input_mutations:after_post_grad_passes",
    "torch._inductor.compile_fx:should_assume_input_aligned": "capture.guards.input_memory:doubting_alignment",
    "torch._inductor.graph:should_assume_input_aligned": "capture.guards.input_memory:doubting_alignment",
    "torch._inductor.graph:GraphLowering.placeholder": (
        "compat.workarounds.inductor:taking_saved_bools capture.guards.cudagraph_inputs:noting_copied_views"
    ),
    "torch._inductor.graph:SubgraphLowering.__init__": "compat.workarounds.inductor:donating_nothing_to_subgraphs",
    "torch._inductor.scheduler:SchedulerNode.recompute_size_and_body": "compat.workarounds.inductor:keeping_dependencies",
    "torch._inductor.scheduler:Scheduler.fusable_weak_dep": "compat.workarounds.inductor:seeing_earlier_mutations",
    "torch._inductor.scheduler:Scheduler.should_partition": (
        "inductor.launch_ir:outside_cuda_graphs capture.guards.cudagraph_inputs:keeping_views_out"
    ),
    "torch._inductor.compile_fx:aot_export_module": (
        "ops.in_place.planning:planning_exported_graphs export.prepare:preparing_launches"
    ),
    "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.write_wrapper_decl": (
        "inductor.aoti.input_checks:checking_inputs"
    ),
    "torch._export.serde.serialize:ExportedProgramDeserializer.deserialize": "export.loading:noting_guards",
    "torch._inductor.codecache:FxGraphHashDetails.__init__": (
        "inductor.cache_key:keyed_by_plugin capture.guards.cudagraph_inputs:keyed_by_views"
    ),
    "torch.compiler._cache:CacheArtifactManager.serialize": "caches.binaries:saving_binaries",
}

# These go with SUPPORT. Each makes a change that is not one replacement, and returns how to undo it.
OTHER_CHANGES = (
    "runtime.subclasses:marking_null_addresses",  # Tensor.__init_subclass__, and `data_ptr` of each wrapper subclass
    "caches.store:keeping_analyses",
)

# After a graph break these run as in eager. Dynamo must not try to compile them as frames of their own.
NEVER_COMPILED = (
    "triton.runtime.jit:KernelInterface.__getitem__",
    "triton.runtime.jit:KernelInterface.warmup",
    "triton.runtime.jit:JITFunction.run",
    "triton.runtime.interpreter:InterpretedFunction.run",
    "triton.runtime.autotuner:Autotuner.run",
    "triton.runtime.autotuner:Heuristics.run",
    "triton.tools.tensor_descriptor:TensorDescriptor.__init__",
    "triton.tools.tensor_descriptor:TensorDescriptor.from_tensor",
)
OURS_NEVER_COMPILED = (
    "parallel.api:precompile",
    "parallel.api:warmup",
    "legacy_tma:create_1d_tma_descriptor",
    "legacy_tma:create_2d_tma_descriptor",
    "runtime.tuning:field_as_tuned",
    "capture.addresses:plain_address",
    "capture.addresses:TensorAddress.__new__",
    "capture.addresses:TensorAddress.tensor.fget",
)

# Importing these registers the rules of our own ops. That changes nothing for any other op, and it stays, so that
# a backward graph can still be compiled after uninstall().
RULES = (".ops.functionalize", ".ops.on_copies", ".inductor.lowering", ".inductor.assertions")
