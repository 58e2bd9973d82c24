"""A launch, split into what is fixed (the description) and what a graph computes (the operands)."""

import dataclasses
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..compat.triton_language import compilable
from ..errors import DescriptionFormatError, explained
from . import constants
from .batching import Batching
from .kernel_id import KernelId
from .parameters import (
    Operand,
    Parameter,
    Scalar,
    build_argument,
    decode_parameters,
    encode_parameters,
    leaves,
    operands_in,
)
from .tuning import Tuning

FORMAT_VERSION = 1
_WITH_BATCHING = 2  # only such a description has this version, so that older releases read all others


class Call(NamedTuple):
    """What goes between the parentheses of `kernel[grid](...)`, launch options included."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def by_name(self, kernel: Any) -> dict[str, Any]:
        """The dict that heuristics and hooks are given."""
        return {**dict(zip(kernel.arg_names, self.args, strict=False)), **self.kwargs}

    def by_operand(self, kernel: Any) -> dict[str, Any]:
        """Like `by_name`, but with each item of a tuple under a name of its own."""
        return dict(leaf for name, value in self.by_name(kernel).items() for leaf in leaves(name, value))

    def flattened(self) -> list[Any]:
        """Every argument, with the items of a tuple in its place."""
        return [value for _, value in leaves("", (*self.args, *self.kwargs.values()))]

    def map(self, convert: Callable[[Any], Any]) -> "Call":
        return Call(tuple(map(convert, self.args)), {name: convert(value) for name, value in self.kwargs.items()})


@dataclasses.dataclass(frozen=True)
class Description:
    """All of a launch that is fixed when it is traced. It travels through graphs as JSON text.

    Every cache can hash that text, and `torch.export` can store it. With `tuning`, it describes the call of the
    autotuner: what was passed, in the order in which it was passed.
    """

    kernel: KernelId
    parameters: Mapping[str, Parameter]  # in the kernel's order; constants left at their default are absent
    positional: int  # how many were passed by position: a parameter named `num_stages` is an option only by keyword
    options: Mapping[str, Any]  # num_warps and the like
    writes: tuple[str, ...] = ()  # operands that the kernel or a hook may write through
    reports: bool = False  # it prints or asserts
    untracked: bool = False  # it follows addresses of unknown origin, or stores addresses
    own_scratch: bool = False  # the traced code has called triton.set_allocator, so torch provides scratch memory
    starred: bool = False  # the last positional parameter is `*args`, and holds a Group
    tuning: Tuning | None = None
    waits: tuple[str, ...] = ()  # operands through which it may acquire what another stream, device or the host wrote
    signals: tuple[str, ...] = ()  # operands through which it may release what was written before
    untracked_reads_only: bool = False  # it is `untracked` only for plain reads through addresses of unknown origin
    indexed: tuple[str, ...] = ()  # operands to which it adds a loaded or large offset, which may lead to other tensors
    strides_read: tuple[str, ...] = ()  # under vmap: tensors whose interleaving strides were read, and those numbers
    call_id: str = ""  # set only while something listens to events, so that it can tell equal launches apart

    def to_text(self) -> str:
        """The keys are the names of the fields, in their order. Empty fields are left out."""
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        data.update(
            kernel=str(self.kernel),
            parameters=encode_parameters(self.parameters),
            options=constants.encode_values(self.options),
            tuning=self.tuning and self.tuning.encode(),
            batching=self.kernel.batching and self.kernel.batching.encode(),
            version=_WITH_BATCHING if self.kernel.batching else FORMAT_VERSION,
        )
        return json.dumps({key: value for key, value in data.items() if value})

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def from_text(text: str) -> "Description":
        try:
            data = json.loads(text)
            if data["version"] not in (FORMAT_VERSION, _WITH_BATCHING):
                raise ValueError(f"its format version is {data['version']!r}, and our newest is {_WITH_BATCHING}")
            batching = Batching.decode(data["batching"]) if data["version"] == _WITH_BATCHING else None
            fields: dict[str, Any] = {
                each.name: tuple(data[each.name]) if each.default == () else data[each.name]
                for each in dataclasses.fields(Description)
                if each.name in data
            }
            fields.update(
                kernel=dataclasses.replace(KernelId.parse(data["kernel"]), batching=batching),
                parameters=decode_parameters(data["parameters"]),
                positional=data.get("positional", 0),
                options=constants.decode_values(data.get("options", {})),
                tuning=Tuning.decode(data["tuning"]) if "tuning" in data else None,
            )
            return Description(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            remedy = "Upgrade torch_triton_hop, or export again."
            raise DescriptionFormatError(explained(f"Cannot read a launch description: {error}.", remedy)) from error

    def with_new_call_id(self) -> "Description":
        """The id is random, so that no cache has code for a graph that holds it."""
        return dataclasses.replace(self, call_id=uuid.uuid4().hex)

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        """By name, in the order of the parameters."""
        return {name: leaf for item in self.parameters.items() for name, leaf in operands_in(*item)}

    @functools.cached_property
    def tensors(self) -> list[str]:
        """The names of the operands that are tensors."""
        return [name for name, operand in self.operands.items() if not isinstance(operand, Scalar)]

    @functools.cached_property
    def constexprs(self) -> frozenset[str]:
        """The parameters that are constexprs, but whose values a graph computes. Each value has a binary of its own."""
        given = [self.parameters, *(each.derived for each in (self.tuning.variants if self.tuning else ()))]
        numbers = {name for each in given for name, parameter in each.items() if isinstance(parameter, Scalar)}
        return frozenset(each.name for each in compilable(self.kernel.resolve()).params if each.is_constexpr) & numbers

    @property
    def may_write_anything(self) -> bool:
        """Whether it stores an address, or writes or waits through one of unknown origin."""
        return self.untracked and not self.untracked_reads_only

    @property
    def has_other_effects(self) -> bool:
        """Whether it does more than read and write its operands."""
        return self.reports or self.untracked or bool(self.waits or self.signals)

    @property
    def sees_other_writes(self) -> bool:
        """Whether memory that is not among its operands may change while it runs: it writes that, or waits for it.

        A kernel that also signals, and writes what it waits on, holds a lock among its own programs.
        """
        only_waits = any(name not in self.writes or not self.signals for name in self.waits)
        return only_waits or self.may_write_anything

    def call_arguments(self, value_of: Callable[[str, Operand], Any]) -> Call:
        """Rebuilds the user's call, with `value_of(name, kind)` for each operand."""
        values = [(name, build_argument(name, parameter, value_of)) for name, parameter in self.parameters.items()]
        args = tuple(value for _, value in values[: self.positional])
        args = (*args[:-1], *args[-1]) if self.starred else args
        return Call(args, {**dict(values[self.positional :]), **self.options})


@dataclasses.dataclass(frozen=True)
class Launch:
    """A description with values. Each stage has its own kind: proxies, fake tensors, Inductor IR, real tensors."""

    description: Description
    grid: Sequence[Any]  # three sizes; with tuning, three for each variant
    operands: Mapping[str, Any]
    descriptors: Mapping[str, Mapping[str, Any]]  # by operand: every field of a TensorDescriptor but `base`
    offsets: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by operand: bytes added to its address
    # By operand: dtype, shape and strides of the user's view at that address. Only an autotuner's hooks can tell.
    layouts: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def values(self) -> dict[str, Any]:
        """Everything but the description, as nested dicts and lists."""
        return {name: value for name, value in vars(self).items() if name != "description"}

    def constexprs(self) -> dict[str, Any]:
        """The operands that are constexprs. Those of an autotuner's variants are named like `BLOCK@1`."""
        names = self.description.constexprs
        return {name: each for name, each in self.operands.items() if name.partition("@")[0] in names} if names else {}

    def descriptor_strides(self, name: str) -> dict[str, Any]:
        return {f"{name}.strides.{index}": each for index, each in enumerate(self.descriptors[name]["strides"])}

    def with_operands(self, operands: Mapping[str, Any]) -> "Launch":
        """The same launch with these operands added or replaced."""
        return dataclasses.replace(self, operands={**self.operands, **operands})

    def map(self, convert: Callable[[Any], Any]) -> "Launch":
        """The same launch with each value converted."""
        return Launch(self.description, **_converted(self.values(), convert))


def names_under(texts: Iterable[str], *keys: str) -> list[str]:
    """The names of kernels or classes that stand under these keys, anywhere in some descriptions."""
    pattern = rf'"(?:{"|".join(keys)})": ("(?:[^"\\]|\\.)*#\w+")'
    return sorted({json.loads(name) for text in texts for name in re.findall(pattern, text)})


def kernels_named_in(texts: Iterable[str]) -> list[KernelId]:
    """The kernels of some descriptions, and each function that is passed as a constexpr."""
    return [KernelId.parse(name) for name in names_under(texts, "kernel", "function")]


def tuning_of(description: Description) -> Tuning:
    """The `tuning` of a description that is known to have one."""
    assert description.tuning is not None
    return description.tuning


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts each value in nested dicts, lists and tuples.

    It is no closure, because a recursive one is a reference cycle, which would keep tensors alive.
    """
    if isinstance(value, dict):
        return {key: _converted(item, convert) for key, item in value.items()}
    return [_converted(item, convert) for item in value] if isinstance(value, list | tuple) else convert(value)
