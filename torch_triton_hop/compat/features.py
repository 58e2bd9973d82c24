"""The parts of the plugin that can be turned off alone, if this torch lacks a private name that only they need."""

import dataclasses

from ..errors import MissingHookError, explained
from .versions import SUPPORTED, format_version, version_of


@dataclasses.dataclass(eq=False)
class Feature:
    name: str
    missing: tuple[str, ...] = ()  # `install()` fills it in

    def require(self, is_used: bool = True) -> None:
        if self.missing and is_used:
            raise missing_error(self.missing, self.name)


CORE = Feature("any launch")
COMPILED_AUTOGRAD = Feature("compiled autograd")
CONTROL_FLOW = Feature("a launch beside `cond`, a loop or a nested region")
CUDA_GRAPHS = Feature("CUDA graphs")
DDP = Feature("DistributedDataParallel")
EXPORT = Feature("torch.export")
FLOP_COUNTS = Feature("counting FLOPs")
FUSION = Feature("fusing ops into a launch")
INDUCTOR = Feature("Inductor")
PACKAGES = Feature("AOTInductor packages")
PRECOMPILATION = Feature("saving compiled functions")
REPROS = Feature("repro scripts")
TRACE_THROUGH = Feature("`trace_through`")
TRAINING = Feature("gradients")


def missing_error(names: tuple[str, ...], purpose: str) -> MissingHookError:
    versions = f"torch {version_of('torch')} with Triton {version_of('triton')}"
    cause = f"For {purpose}, torch_triton_hop needs {', '.join(names).replace(':', '.')}, which {versions} lacks."
    oldest, newest = map(format_version, SUPPORTED["torch"])
    return MissingHookError(explained(cause, f"Use torch {oldest} to {newest}, with the Triton that it ships with."))
