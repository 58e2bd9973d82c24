"""Names a kernel by content, so that a graph means the same in every process."""

import dataclasses
import importlib
from typing import Any

from triton.runtime.jit import JITCallable, KernelInterface

from ..compat.triton_language import KERNEL_TYPES
from ..errors import KernelChangedError, KernelNotFoundError, explained
from .fingerprint import fingerprint

# Closures and notebook cells cannot be imported, so they are only ever found here. The references are
# strong because a backward graph can run after the user has dropped the kernel.
_registry: dict["KernelId", Any] = {}


@dataclasses.dataclass(frozen=True)
class KernelId:
    module: str
    name: str  # qualified
    digest: str

    @classmethod
    def of(cls, kernel: Any) -> "KernelId":
        identity = cls(kernel.fn.__module__ or "", kernel.fn.__qualname__, fingerprint(kernel))
        _registry[identity] = kernel
        return identity

    @classmethod
    def parse(cls, text: str) -> "KernelId":
        module, _, rest = text.partition(":")
        name, _, digest = rest.rpartition("#")
        return cls(module, name, digest)

    def __str__(self) -> str:
        return f"{self.module}:{self.name}#{self.digest}"

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def resolve(self) -> Any:
        if self not in _registry:
            kernel = self._import()
            if fingerprint(kernel) != self.digest:
                cause = f"The source of {self.module}:{self.name}, or of something it uses, has changed."
                raise KernelChangedError(explained(cause, "Capture the graph again, or restore the source."))
            _registry[self] = kernel
        return _registry[self]

    def _import(self) -> Any:
        cause = f"The graph launches {self.module}:{self.name}, which is not an importable Triton kernel."
        remedy = "Define the kernel at the top level of a module that this process can import."
        try:
            found: Any = importlib.import_module(self.module)
            for attribute in self.name.split("."):
                found = getattr(found, attribute)
        except (ImportError, AttributeError, ValueError) as error:
            raise KernelNotFoundError(explained(f"{cause} ({error})", remedy)) from error
        while isinstance(found, KernelInterface) and not isinstance(found, KERNEL_TYPES):
            found = found.fn  # below triton.autotune and triton.heuristics
        if not isinstance(found, (JITCallable, *KERNEL_TYPES)):
            raise KernelNotFoundError(explained(cause, remedy))
        return found
