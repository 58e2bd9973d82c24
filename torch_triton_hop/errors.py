"""The errors, each named for the mistake. docs/errors.md lists them."""


class TritonHopError(Exception):
    """Base of every error that the plugin raises."""


def explained(cause: str, remedy: str, location: str | None = None) -> str:
    """The text of an error: what went wrong, where in the user's code, and what to do about it."""
    where = f"\n  At: {location}" if location else ""
    return f"{cause}{where}\n  Remedy: {remedy}"


class MissingHookError(TritonHopError):
    """The installed torch or Triton lacks something that the plugin needs."""


class NotInstalledError(TritonHopError):
    """A graph that holds a launch is being transformed without `install()`."""


class UnsupportedLaunchError(TritonHopError):
    """A launch cannot be put in a graph. Dynamo breaks the graph there, unless `fullgraph=True`."""


class InvalidDescriptorError(UnsupportedLaunchError):
    """A TMA descriptor breaks one of the hardware's rules."""


class KernelCompilationError(UnsupportedLaunchError):
    """Triton rejected the kernel or its arguments. Triton's own error is the cause."""


class UnsupportedModeError(TritonHopError):
    """The compiler was asked for a kind of output that cannot hold a launch."""


class KernelNotFoundError(TritonHopError):
    """A graph names a kernel that this process cannot import."""


class KernelChangedError(TritonHopError):
    """A graph names a kernel whose source has changed since."""


class DescriptionFormatError(TritonHopError):
    """A graph holds a launch description that this version cannot read."""


class UnforeseenConfigError(TritonHopError):
    """An autotuner has come up with a config that the graph was not traced for."""


class InterpreterLimitError(TritonHopError):
    """Triton's interpreter cannot run this kernel correctly on CPU tensors."""


class UnexpectedWriteError(TritonHopError):
    """Under TRITON_HOP_CHECK=1, a kernel changed a tensor that the analysis said it would not."""


class DriverError(TritonHopError, RuntimeError):
    """The CUDA driver refused a call. Also a RuntimeError, which is what Triton's own launch raises."""
