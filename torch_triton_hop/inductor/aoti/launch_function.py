"""The C++ function that makes one launch: it picks a binary, converts the operands, and calls the driver."""

import hashlib
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from ...compat.triton_binary import launch_settings, missing_from_packages, operand_types
from ...description.launch import Launch
from ...description.parameters import Descriptor, Scalar
from ...runtime.launcher.packing import BinaryParameter, NotCovered, Slot, list_parameters, template_arguments
from ..cpp_literals import string_literal
from .architectures import other_images
from .binaries import Binary, cannot_package

_CONVERSIONS = {
    **{f"i{bits}": f"launch.narrow<int{bits}_t>" for bits in (8, 16, 32)},
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 16, 32, 64)},
    "i1": "uint8_t",
    "u1": "uint8_t",
    "i64": "int64_t",
    "fp16": "to_float16",
    "bf16": "to_bfloat16",
    "fp32": "float",
    "fp64": "double",
}
_LARGEST_SCRATCH_ALIGNMENT = 512  # what torch's allocator gives


def binary_name(binary: Binary) -> str:
    """A C++ name from the binary's content, since specializations often come to the same cubin."""
    content = binary.compiled.kernel + _launch_settings(binary.compiled.metadata).encode()
    return f"binary_{hashlib.sha256(content).hexdigest()[:16]}"


def binary_definition(binary: Binary) -> str:
    name, settings = binary_name(binary), _launch_settings(binary.compiled.metadata)
    others = {f"{name}_image_{index}": image for index, image in enumerate(other_images(binary.compiled))}
    lines = [_array(*each) for each in {f"{name}_cubin": binary.compiled.kernel, **others}.items()]
    if others:
        lines.append(f"const char* const {name}_others[] = {{{', '.join(others)}, nullptr}};")
    lines.append(f"Binary {name} = {{{name}_cubin, {settings}, {{}}, {f'{name}_others' if others else 'nullptr'}}};")
    return "\n".join(lines)


def _array(name: str, data: bytes) -> str:
    lines = "\n".join(string_literal(data[start : start + 1024]) for start in range(0, len(data), 1024))
    return f"alignas(16) const char {name}[] =\n{lines};"


def _launch_settings(metadata: Any) -> str:
    return f'{string_literal(metadata.name)}, "sm_{metadata.target.arch}", {_braced(launch_settings(metadata))}'


def launch_definition(template: Launch, types: Sequence[str], binaries: list[Binary]) -> str:
    """What follows the function's name. `types` are the C++ types of the slots; a tensor is given as its address."""
    kernel = template.description.kernel
    parameters = "".join(f", {each} v{index}" for index, each in enumerate(types))
    lines = [
        f"const int64_t grid[] = {_braced(template.grid)};",
        "if (grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return;",
        f"Launch launch({string_literal(f'the Triton kernel `{kernel.name}`')}, device, stream);",
    ]
    branches = [(_assumptions(template, binary), binary) for binary in binaries]
    branches.sort(key=lambda branch: -sum("==" in each for each in branch[0]))  # the most specialized first
    for number, (assumptions, binary) in enumerate(branches):
        lines += [f"if ({' && '.join(assumptions) or 'true'})", f"  {_launch_of(template, binary, number)}"]
    lines.append(_refusal(template, types))
    body = "".join(f"  {line}\n" for line in lines)
    return f"(int device, void* stream, CachedMap* maps{parameters}) {{\n{body}}}"


def _assumptions(template: Launch, binary: Binary) -> list[str]:
    """The C++ conditions under which the binary may be launched. They are read from it, so none is missed."""
    conditions = []
    for name, known in operand_types(binary.compiled.src).items():
        if isinstance(template.operands.get(name), Slot):
            value, example = _operand(template, name), binary.sample[name]
            is_integer = isinstance(template.description.operands[name], Scalar) and type(example) is int
            if known.name == "constexpr":
                conditions.append(f"{value} == {int(example)}")
            elif is_integer and not known.is_annotated:
                conditions.append(f"{'' if known.name == 'i32' else '!'}fits<int32_t>({value})")
            if known.is_multiple_of_16:
                conditions.append(f"{value} % 16 == 0")
    return conditions


def _launch_of(template: Launch, binary: Binary, number: int) -> str:
    if missing := missing_from_packages(binary.compiled.metadata, _LARGEST_SCRATCH_ALIGNMENT):
        raise cannot_package(template, f"it needs {missing}", "Use torch.compile.")
    try:
        parameters = list_parameters(binary.compiled, template_arguments(template, binary.sample))
    except NotCovered as need:
        raise cannot_package(template, str(need), "Match the parameter's annotation.") from need
    # Each binary has tensor maps of its own, because it fixes their format.
    maps = itertools.count(number * len(template.descriptors))
    codes = [
        _tensor_map(template, each, next(maps)) if each.argument.kind is Descriptor else _conversion(template, each)
        for each in parameters
    ]
    return f"return launch.run({', '.join([binary_name(binary), 'grid', *codes])});"


def _tensor_map(template: Launch, parameter: BinaryParameter, index: int) -> str:
    name, fields, tensor_map = parameter.operand, parameter.argument.fields, parameter.tensor_map
    if tensor_map is None:
        why = f"`{name}` is no ordinary tiled tensor map: it is im2col or padded fp4, or the GPU is older than Hopper"
        raise cannot_package(template, why, "Pass a pointer and make the descriptor in the kernel.")
    format_ = f"{{{', '.join(map(str, tensor_map.head))}, {_braced(tensor_map.box)}}}"
    key = f"{{{_operand(template, name)}, {_braced(fields['shape'])}, {_braced(fields['strides'])}}}"
    return f"launch.map(maps[{index}], {format_}, {key})"


def _conversion(template: Launch, parameter: BinaryParameter) -> str:
    argument = parameter.argument
    is_address = argument.kind is not Scalar or parameter.type.startswith("*")
    conversion = "int64_t" if is_address else _CONVERSIONS.get(parameter.type)
    if conversion is None or (isinstance(argument.example, float) and "int" in conversion):
        why = f"`{parameter.operand}` is a {type(argument.example).__name__} where the kernel takes {parameter.type}"
        raise cannot_package(template, why, "Match the parameter's annotation.")
    return f"{conversion}({_sum(argument.value, argument.offset)})"


def _refusal(template: Launch, types: Sequence[str]) -> str:
    slots = {name: value for name, value in template.operands.items() if isinstance(value, Slot)}
    names = [name for name, slot in slots.items() if types[slot.index] != "double"]
    why = string_literal(f"the package has no binary for [{', '.join(names)}] being ")
    remedy = string_literal(". Either the kernel does not compile for them, or it must be exported with such inputs.")
    return f"launch.refuse({why} + listed({{{', '.join(_operand(template, name) for name in names)}}}) + {remedy});"


def _operand(template: Launch, name: str) -> str:
    return _sum(template.operands[name], template.offsets.get(name))


def _sum(value: Any, offset: Any) -> str:
    return _value(value) if offset is None else f"({_value(value)} + {_value(offset)})"


def _braced(values: Sequence[Any]) -> str:
    return f"{{{', '.join(map(_value, values))}}}"


def _value(value: Any) -> str:
    if isinstance(value, Slot):
        return f"v{value.index}"
    if not isinstance(value, int):  # as bits, because C++ has no literal for infinity
        return f"same_bits<double>({struct.unpack('Q', struct.pack('d', float(value)))[0]:#x}ull)"
    if abs(value) < 2**63:
        return str(int(value))
    return f"{value}ull" if value > 0 else "INT64_MIN"
