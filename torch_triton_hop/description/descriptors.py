"""A descriptor's fields as graph values: numbers, lists and text."""

import json
from collections.abc import Mapping
from typing import Any

from ..compat.triton_descriptors import DESCRIPTOR_TYPES
from . import constants
from .parameters import Descriptor


def storable_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A descriptor's fields as a graph holds them.

    Flags that are off are left out, so that a graph does not depend on which flags this Triton has.
    """
    stored = {name: list(each) if isinstance(each, tuple) else each for name, each in fields.items()}
    if "layout" in stored:  # Gluon's
        stored["layout"] = json.dumps(constants.encode(stored["layout"]))
    return {name: value for name, value in stored.items() if value is not False}


def make_descriptor(operand: Descriptor, base: Any, fields: Mapping[str, Any]) -> Any:
    """Triton's descriptor object, from stored fields.

    Its checks are skipped, because they need real sizes. Call `__post_init__()` to make them.
    """
    descriptor = object.__new__(DESCRIPTOR_TYPES[operand.kind])
    vars(descriptor).update({name: field_value(name, stored) for name, stored in fields.items()}, base=base)
    return descriptor


def field_value(name: str, stored: Any) -> Any:
    """One stored field as Triton's descriptor holds it."""
    if name == "layout":
        return constants.decode(json.loads(stored))
    return list(stored) if isinstance(stored, list) else stored
