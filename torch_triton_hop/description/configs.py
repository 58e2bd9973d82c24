"""From the call of an autotuner and one of its configs to the launch of the kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..compat.triton_language import compilable
from .launch import Description, Launch, tuning_of
from .parameters import Constant, Group, Parameter, Scalar, item_name, operands_in
from .tuning import derived_operand, variant_grid


def configured(launch: Launch, variant_index: int, values: Mapping[str, Any]) -> Launch:
    """The plain launch that an autotuned one comes to under a config, whose `all_kwargs()` are `values`.

    Works on the values of any stage.
    """
    variant, operands = tuning_of(launch.description).variants[variant_index], dict(launch.operands)
    for item in variant.derived.items():
        operands.update({name: operands[derived_operand(name, variant_index)] for name, _ in operands_in(*item)})
    plain = _plain_description(launch.description, variant.derived, values, operands)
    descriptors = {name: {**fields, **variant.fields.get(name, {})} for name, fields in launch.descriptors.items()}
    operands = {name: operands[name] for name in plain.operands}
    return Launch(plain, variant_grid(launch.grid, variant_index), operands, descriptors, launch.offsets)


def _plain_description(
    description: Description, derived: Mapping[str, Parameter], values: Mapping[str, Any], operands: dict[str, Any]
) -> Description:
    """Sorts what the call, the heuristics and the config give into parameters and options. Adds to `operands`."""
    given, parameters = {**description.parameters, **derived}, {}
    for each in compilable(description.kernel.resolve()).params:
        if each.name in given:
            parameters[each.name] = given.pop(each.name)
        elif each.name in values or (each.has_default and not each.is_constexpr):
            value = values.get(each.name, each.default)
            parameters[each.name] = Constant(value) if each.is_constexpr else _run_time(each.name, value, operands)
    derived_options = {name: each.value for name, each in given.items() if isinstance(each, Constant)}
    options = {**description.options, **values, **derived_options}
    options = {name: value for name, value in options.items() if name not in parameters}
    return dataclasses.replace(description, parameters=parameters, options=options, tuning=None)


def _run_time(name: str, value: Any, operands: dict[str, Any]) -> Parameter:
    """The parameter for a config's value, or a default, that is no constexpr. Adds its numbers to `operands`."""
    if isinstance(value, tuple):
        items = tuple(_run_time(item_name(name, index), item, operands) for index, item in enumerate(value))
        return Group(items, getattr(value, "_fields", None))
    if not isinstance(value, int | float):
        return Constant(value)
    operands[name] = value
    return Scalar()
