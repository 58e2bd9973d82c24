"""The errors, each named for the mistake. docs/reference/errors.md has a program and a fix for each."""

_AT, _REMEDY = "\n  At: ", "\n  Remedy: "


class TritonHopError(Exception):
    """Base of every error that the plugin raises."""


def explained(cause: str, remedy: str, location: str | None = None) -> str:
    """The text of an error: what went wrong, where in the user's code, and what to do about it."""
    return located(f"{cause}{_REMEDY}{remedy}", location)


def located(text: str, location: str | None) -> str:
    """Adds the place to what `explained` has made, unless it has one."""
    cause, separator, remedy = text.rpartition(_REMEDY)
    return f"{cause}{_AT}{location}{separator}{remedy}" if location and _AT not in cause else text


class MissingHookError(TritonHopError):
    """Triton is missing, or torch or Triton lacks something that the plugin, or one of its features, needs."""


class NotInstalledError(TritonHopError):
    """A graph that holds a launch is being transformed without `install()`."""


class PackageNameError(TritonHopError, ValueError):
    """`trace_through` was given something other than the names of packages that it can trace."""


class NotAKernelError(TritonHopError, TypeError):
    """A function that takes a Triton kernel was given something else."""


class UnsupportedLaunchError(TritonHopError):
    """A launch cannot be put in a graph. Dynamo breaks the graph there, unless `fullgraph=True`."""


class InvalidDescriptorError(UnsupportedLaunchError):
    """A TMA descriptor breaks one of the hardware's rules."""


class KernelCompilationError(UnsupportedLaunchError):
    """Triton rejected the kernel or its arguments. Triton's own error is the cause."""


class WrapperTensorError(UnsupportedLaunchError):
    """A kernel was given a tensor that only wraps others, such as a DTensor, or the address of one."""


class UnbatchedWriteError(UnsupportedLaunchError):
    """Under `vmap`, a kernel writes a tensor that is not batched, while another of its tensors is."""


class BatchLayoutError(UnsupportedLaunchError):
    """`vmap` has interleaved the examples of a tensor, and it is not known which layout the kernel counts on."""


class UnsafeGradientError(TritonHopError):
    """Dynamo would trace an `autograd.Function` wrongly, or state that its backward reads has changed."""


class UnsupportedModeError(TritonHopError):
    """A launch cannot work in this kind of subgraph, graph or package."""


class InputMismatchError(TritonHopError):
    """An exported graph is called with tensors whose dtype, strides or addresses its launches were not traced for."""


class KernelNotFoundError(TritonHopError):
    """A graph names a kernel that this process cannot import."""


class KernelChangedError(TritonHopError):
    """A graph names a kernel whose source has changed since."""


class DescriptionFormatError(TritonHopError):
    """A graph holds a launch description that this version cannot read."""


class UnforeseenConfigError(TritonHopError):
    """An autotuner has chosen a config that the graph was not traced for."""


class InterpreterLimitError(TritonHopError):
    """Triton's interpreter cannot run this kernel correctly on CPU tensors."""


class UnexpectedWriteError(TritonHopError):
    """A kernel writes a tensor that the analysis said it would not."""


class DriverError(TritonHopError, RuntimeError):
    """The CUDA driver refused a call. Also a RuntimeError, which is what Triton's own launch raises."""


class WorkerError(TritonHopError):
    """A process that compiles kernels has died, or could not start."""


class UnknownTargetError(TritonHopError, ValueError):
    """`precompile` was given a target that names no GPU."""


class StickyModeError(TritonHopError, ValueError):
    """TORCH_COMPILE_STICKY_CACHE has a value that is no mode."""


class UncacheableError(TritonHopError):
    """A sticky cache cannot have this name, or cannot replace this function or call."""


class ArtifactError(TritonHopError):
    """Base of the errors that say why a sticky cache has no artifact for a call."""


class MissingArtifactError(ArtifactError):
    """The sticky cache has stored nothing."""


class ArtifactMismatchError(ArtifactError):
    """No stored variant takes these arguments."""


class StaleArtifactError(ArtifactError):
    """Code or a global that the function uses has changed since the build."""


class ForeignArtifactError(ArtifactError):
    """The artifact was stored for another function, format, GPU or CPU, or version of torch, Triton or Python."""


class DamagedArtifactError(ArtifactError):
    """A stored file is truncated, altered or missing."""
