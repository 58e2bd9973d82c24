"""From the call of an autotuner and one of its configs to the launch of the kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..compat.triton_language import compilable
from .launch import Launch
from .parameters import Constant, Group, Parameter, Scalar, item_name, operands_in
from .tuning import derived_operand


def configured(launch: Launch, variant_index: int, values: Mapping[str, Any]) -> Launch:
    """`values` are the config's `all_kwargs()`. Works on the values of any stage."""
    description = launch.description
    assert description.tuning is not None
    variant, operands = description.tuning.variants[variant_index], dict(launch.operands)
    for item in variant.derived.items():
        operands.update({name: operands[derived_operand(name, variant_index)] for name, _ in operands_in(*item)})
    given, parameters = {**description.parameters, **variant.derived}, {}
    for each in compilable(description.kernel.resolve()).params:
        if each.name in given:
            parameters[each.name] = given.pop(each.name)
        elif each.name in values or (each.has_default and not each.is_constexpr):
            value = values.get(each.name, each.default)
            parameters[each.name] = Constant(value) if each.is_constexpr else _run_time(each.name, value, operands)
    derived_options = {name: each.value for name, each in given.items() if isinstance(each, Constant)}
    options = {**description.options, **values, **derived_options}
    options = {name: value for name, value in options.items() if name not in parameters}
    plain = dataclasses.replace(description, parameters=parameters, options=options, tuning=None)
    descriptors = {name: {**fields, **variant.fields.get(name, {})} for name, fields in launch.descriptors.items()}
    operands = {name: operands[name] for name in plain.operands}
    return Launch(plain, launch.grid[3 * variant_index :][:3], operands, descriptors, launch.offsets)


def _run_time(name: str, value: Any, operands: dict[str, Any]) -> Parameter:
    if isinstance(value, tuple):
        items = tuple(_run_time(item_name(name, index), item, operands) for index, item in enumerate(value))
        return Group(items, getattr(value, "_fields", None))
    if not isinstance(value, int | float):
        return Constant(value)
    operands[name] = value
    return Scalar()
