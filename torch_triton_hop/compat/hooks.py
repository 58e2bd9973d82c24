"""Checks that this torch and Triton have the private names that the plugin uses, before anything is patched."""

import collections
import importlib.util
import pkgutil
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import MissingHookError, explained
from . import patches
from .features import CORE, DDP, FLOP_COUNTS, INDUCTOR, PACKAGES, TRAINING, Feature, missing_error
from .versions import SUPPORTED, parse_version, version_of

_PACKAGE = str(Path(__file__).parents[1])

# The attributes that are used but not patched. What is imported needs no entry, since importing finds it missing.
_ATTRIBUTES = {
    CORE: {
        "torch._C._dynamo.guards": "RootGuardManager.add_epilogue_lambda_guard",
        "torch._dynamo": "reset_code_caches",
        "torch._dynamo.side_effects": "SideEffects.track_object_existing",
        "torch._dynamo.variables": "VariableTracker.build builder.VariableBuilder.wrap_symint",
        "torch._subclasses.fake_tensor": "FakeTensorConverter.invalidate_constant_aliases",
        "torch._subclasses.functional_tensor": (
            "FunctionalTensor.is_base_tensor PythonFunctionalizeAPI.mark_mutation_hidden_from_autograd"
        ),
        "triton.runtime.interpreter": "ASTTransformer _implicit_cvt _patch_lang interpreter_semantic",
        "triton.runtime.jit": "JITFunction._pack_args",
    },
    DDP: {"torch._dynamo.backends.distributed": "bucket_has_external_output"},
    FLOP_COUNTS: {
        "torch.utils._python_dispatch": "_get_current_dispatch_mode_stack",
        "torch.utils.flop_counter": "FlopCounterMode._count_flops",
    },
    INDUCTOR: {
        "torch": "_TorchCompileInductorWrapper",
        "torch._inductor.codegen.cpp_wrapper_cpu": "CppWrapperCpu.generate_scoped_gil_acquire",
        "torch._inductor.codegen.wrapper": "PythonWrapperCodegen.codegen_sizevar",
        "torch._inductor.fx_passes.reinplace": "inplaceable_ops",
        "torch._inductor.graph": "GraphLowering.try_get_buffer",
        "torch._inductor.ir": (
            "DonatedBuffer ExternKernel.require_exact_strides ExternKernel.unwrap_storage_for_input MultiOutput "
            "MutationOutput NoneLayout ReinterpretView as_storage_and_layout is_storage_and_layout"
        ),
        "torch._inductor.lowering": "as_strided clone copy_ empty_strided",
    },
    PACKAGES: {"torch._C": "_aoti.AOTIModelPackageLoader"},
    TRAINING: {
        "torch._dynamo.side_effects": "SideEffects.codegen_update_mutated SideEffects.is_empty",
        "torch._dynamo.symbolic_convert": "InstructionTranslatorBase.step",
        "torch._functorch.autograd_function": "DynamoAutogradFunctionTraceHelper.fwd_trace_helper",
    },
}


def check_features() -> list[Feature]:
    """Turns off each feature that lacks a name, and returns those. Raises MissingHookError if no launch could work."""
    _require_triton()
    needed = collections.defaultdict(list)
    for feature, name in _needed_names():
        needed[feature].append(name)
    for feature, names in needed.items():
        feature.missing = _missing(names)
    CORE.require()
    if parse_version(version := version_of("torch")) > SUPPORTED["torch"][1]:
        text = f"torch_triton_hop is not tested with torch {version}, and keeps its workarounds on."
        warnings.warn(text, stacklevel=1)
    return [feature for feature in needed if feature.missing]


def require(names: Iterable[str], purpose: str = "`explain`") -> None:
    """Raises MissingHookError unless all of these "module:name" exist."""
    if missing := _missing(names):
        raise missing_error(missing, purpose)


def is_needed(patch: patches.Patch) -> bool:
    """A nightly build counts as older than its release, since it may lack the fix."""
    torch_version = pkgutil.resolve_name("torch.torch_version:TorchVersion")(version_of("torch"))
    has_target = patch.added_in is None or not torch_version < patch.added_in
    return has_target and (patch.fixed_in is None or bool(torch_version < patch.fixed_in))


def own_name(name: str) -> str:
    """The full name of something that patches.py names within the plugin."""
    return f"{__name__.partition('.')[0]}.{name}"


def _needed_names() -> Iterator[tuple[Feature, str]]:
    for patch in filter(is_needed, (*patches.SUPPORT, *patches.CAPTURE)):
        yield from ((patch.feature, name) for name in (patch.target, own_name(patch.wrapper)))
    yield from ((CORE, name) for name in (*patches.NEVER_COMPILED, *map(own_name, patches.RULES)))
    for feature, modules in _ATTRIBUTES.items():
        yield from ((feature, f"{module}:{name}") for module, names in modules.items() for name in names.split())


def _missing(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(_what_is_missing, names))))


def _what_is_missing(name: str) -> str | None:
    """For one of our own modules, that is the name which it fails to import."""
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        if not name.startswith(own_name("")):
            return name
        ours = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(_PACKAGE)]
        return f"a name that line {ours[-1].lineno} of {ours[-1].filename} uses ({error})"
    return None


def _require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        cause = "Triton is not installed. A build of torch for the CPU does not bring it."
        raise MissingHookError(explained(cause, 'Run `pip install ".[triton]"` in the clone of torch_triton_hop.'))
