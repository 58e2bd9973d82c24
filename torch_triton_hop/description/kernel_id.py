"""Names a kernel by content, so that a graph means the same in every process."""

import copy
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITCallable, KernelInterface

from ..compat.triton_language import KERNEL_TYPES, compilable
from ..errors import KernelChangedError, KernelNotFoundError, explained
from .batching import Batching
from .source_hash import SourceHash, fingerprint

# Closures and notebook cells cannot be imported, so they are only ever found here. The references are
# strong because a backward graph can run after the user has dropped the kernel.
_registry: dict["KernelId", "_TrackedKernel"] = {}
_latest: dict[int, "_TrackedKernel"] = {}  # by the id of the kernel
_tuners: dict[str, list[Autotuner]] = {}  # by digest
_DIGEST, _WAS_EDITED = "triton_hop_digest", "triton_hop_was_edited"
_ADOPTED = "triton_hop_adopted"  # maps the digest of a copy in a repro script to that of its original


class _TrackedKernel:
    """A kernel and its source hash, which is computed again only if a global or attribute that it reads is replaced."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.hash = kernel, SourceHash(kernel)

    def digest(self) -> str:
        """The hash of the kernel as it is now. Binaries of another version are dropped from Triton's memory."""
        for look_up, value in self.hash.lookups:
            if look_up() is not value:
                self.hash = SourceHash(self.kernel)
                break
        note_version(self.kernel, self.hash.digest)
        return vars(self.kernel).get(_ADOPTED, {}).get(self.hash.digest, self.hash.digest)


def current_digest(kernel: Any) -> str:
    """The digest of `KernelId.of(kernel)`, but quick while nothing that the kernel reads has changed."""
    if (tracked := _latest.get(id(kernel))) is None:
        tracked = _latest[id(kernel)] = _TrackedKernel(kernel)
    return tracked.digest()


def note_version(kernel: Any, digest: str) -> None:
    """If the digest has changed, drops every kernel's binaries from memory: Triton misses a change of `module.NAME`."""
    state = vars(kernel)
    if state.setdefault(_DIGEST, digest) != digest:
        state.update({_DIGEST: digest, _WAS_EDITED: True})
        for each in (kernel, *known_kernels()):
            for binaries in binary_caches(each):
                binaries.clear()


def binary_caches(kernel: Any) -> list[dict[Any, Any]]:
    """The dicts in which Triton keeps the kernel's binaries in memory, one for each device."""
    return [binaries for binaries, *_ in list(getattr(compilable(kernel), "device_caches", {}).values())]


def was_edited(kernel: Any) -> bool:
    """Whether its digest has changed in this process. Triton computes its own key once, so that is out of date."""
    return _WAS_EDITED in vars(kernel)


@dataclasses.dataclass(frozen=True)
class KernelId:
    module: str
    name: str  # qualified
    digest: str
    batching: Batching | None = None  # it then stands for the wrapper of that kernel, though its text names the kernel

    @classmethod
    def of(cls, kernel: Any) -> "KernelId":
        """Names a jitted function, and remembers it so that `resolve` finds it in this process."""
        tracked = _TrackedKernel(kernel)
        identity = cls(kernel.fn.__module__ or "", kernel.fn.__qualname__, tracked.digest())
        _registry[identity] = tracked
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

    def location(self) -> str:
        code = self._named().kernel.fn.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    def resolve(self) -> Any:
        """The jitted function: one that this process has named before, or else the one that it can import."""
        if (tracked := self._named()).digest() != self.digest:
            cause = f"The source of {self.module}:{self.name}, or of something it uses, has changed."
            raise KernelChangedError(explained(cause, "Export or compile again, or restore the source."))
        return tracked.kernel if self.batching is None else self.batching.wrap(tracked.kernel, self.digest)

    def adopt(self, kernel: Any) -> None:
        """Has a copy stand for the kernel that another process has named so. Its own hash may differ."""
        vars(kernel)[_ADOPTED] = {fingerprint(kernel): self.digest}
        _registry[self] = _TrackedKernel(kernel)

    def guard(self) -> Callable[..., bool] | None:
        """A test that the kernel is unchanged. None if it reads nothing that could change."""
        tracked = self._named()
        return (lambda *_: tracked.digest() == self.digest) if tracked.hash.lookups else None

    def _named(self) -> _TrackedKernel:
        if self.batching is not None:
            return dataclasses.replace(self, batching=None)._named()
        if (tracked := _registry.get(self)) is None:
            kernel = self._known_by_another_module() or self._made_by_factory()
            tracked = _TrackedKernel(self._import() if kernel is None else kernel)
            if tracked.digest() == self.digest:
                _registry[self] = tracked
        return tracked

    def _known_by_another_module(self) -> Any:
        """What was a script in the process that traced the graph may be an ordinary module in this one."""
        if self.module not in ("__main__", "__mp_main__"):
            return None
        matches = (known for known in _registry if (known.name, known.digest) == (self.name, self.digest))
        return next((_registry[known].kernel for known in matches), None)

    def _made_by_factory(self) -> Any:
        """A kernel that is defined in a function cannot be imported, but a global of its module may hold it."""
        if "<locals>" not in self.name:
            return None
        try:
            values = list(vars(importlib.import_module(self.module)).values())
        except (ImportError, ValueError):
            return None
        kernels = (each for value in values for each in layers(value) if issubclass(type(each), KERNEL_TYPES))
        namesakes = (each for each in kernels if each.fn.__qualname__ == self.name)
        return next((each for each in namesakes if fingerprint(each) == self.digest), None)

    def _import(self) -> Any:
        cause = f"The graph launches {self.module}:{self.name}, which is not an importable Triton kernel."
        remedy = "Define the kernel at the top level of a module, and put that module on this process's `sys.path`."
        try:
            *_, found = layers(import_object(self.module, self.name))
        except (ImportError, AttributeError, ValueError) as error:
            raise KernelNotFoundError(explained(f"{cause} ({error})", remedy)) from error
        if not isinstance(found, (JITCallable, *KERNEL_TYPES)):
            raise KernelNotFoundError(explained(cause, remedy))
        return found


@dataclasses.dataclass(frozen=True)
class TunerId:
    """Names an autotuner by a hash of its kernel, key and configs.

    An autotuner has state and hooks of its own, so equal ones are numbered in the order in which they are traced.
    """

    digest: str
    ordinal: int

    @classmethod
    def of(cls, tuner: Autotuner) -> "TunerId":
        digest = _tuner_digest(tuner)
        equals = _tuners.setdefault(digest, [])
        if _state(tuner) not in map(_state, equals):
            equals.append(tuner)
        return cls(digest, [*map(_state, equals)].index(_state(tuner)))

    @classmethod
    def parse(cls, text: str) -> "TunerId":
        digest, _, ordinal = text.partition(".")
        return cls(digest, int(ordinal))

    def __str__(self) -> str:
        return f"{self.digest}.{self.ordinal}"

    def adopt(self, tuner: Autotuner) -> None:
        """Has a copy stand for the autotuner that another process has named so."""
        put_at(_tuners.setdefault(self.digest, []), self.ordinal, tuner)

    @property
    def is_traced(self) -> bool:
        return self.ordinal < len(_tuners.get(self.digest, ()))

    def resolve(self, kernel: KernelId) -> Autotuner:
        """The autotuner: one that this process has traced, or else the only such one in the kernel's module."""
        if self.is_traced:
            return _tuners[self.digest][self.ordinal]
        neighbours = kernel.resolve().fn.__globals__.values()
        tuners = (each for value in neighbours for each in layers(value) if issubclass(type(each), Autotuner))
        found = [tuner for tuner in tuners if _tuner_digest(tuner) == self.digest] or _tuners.get(self.digest, [])
        equals = list({_state(tuner): tuner for tuner in found}.values())
        if len(equals) != 1:
            cause = f"The graph tunes {kernel.name}, but {kernel.module} has {len(equals)} autotuners with its configs."
            remedy = "Restore its configs, define it beside the kernel, or export or compile again."
            raise KernelNotFoundError(explained(cause, remedy))
        return equals.pop()


def same_configs(tuner: Autotuner) -> Callable[..., bool]:
    """A test that the autotuner's key and configs are as they are now. One comparison of lists keeps it quick."""
    keys, configs = copy.copy(tuner.keys), [{**vars(each), "kwargs": dict(each.kwargs)} for each in tuner.configs]
    return lambda *_: list(map(vars, tuner.configs)) == configs and tuner.keys == keys


def known_kernels() -> list[Any]:
    return [each.kernel for each in _registry.values()]


def layers(kernel: Any) -> Iterator[Any]:
    """Yields each triton.autotune and triton.heuristics, from the outermost, and last the jitted function."""
    yield kernel
    while issubclass(type(kernel), KernelInterface) and not issubclass(type(kernel), KERNEL_TYPES):
        kernel = kernel.fn
        yield kernel


def put_at(items: list[Any], index: int, item: Any) -> None:
    """If the list is too short, the item also fills the gap."""
    items += [item] * (index + 1 - len(items))
    items[index] = item


def import_object(module: str, qualified_name: str) -> Any:
    found: Any = importlib.import_module(module)
    for attribute in qualified_name.split("."):
        found = getattr(found, attribute)
    return found


def _state(tuner: Autotuner) -> int:
    """Identifies an autotuner by its attributes, which it shares with what `fast_launch` makes of it."""
    return id(vars(tuner))


def _tuner_digest(tuner: Autotuner) -> str:
    *_, kernel = layers(tuner)
    return fingerprint([kernel, list(tuner.keys), [list(config.all_kwargs().items()) for config in tuner.configs]])
