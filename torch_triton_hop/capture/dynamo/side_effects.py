"""Dynamo applies the traced code's changes to Python objects after the graph has run. Code that runs earlier, during
tracing or inside the graph, would not see them.
"""

import types
from collections.abc import Collection
from typing import Any

from ...compat.dynamo import type_of


def changed_by_traced_code(tx: Any, identities: Collection[int], global_names: Collection[str]) -> str | None:
    """The name of one of these objects or globals, if a change to it is pending."""
    effects = tx.output.side_effects
    tracked = effects.id_to_variable
    for identity in tracked.keys() if global_names else tracked.keys() & identities:
        variable = tracked[identity]
        is_used = identity in identities or getattr(variable.source, "global_name", None) in global_names
        if is_used and effects.is_modified(variable):
            return str(variable.source.name)
    for owner, stores in effects.store_attr_mutations.items():  # the globals of any other module than the frame's
        if issubclass(type_of(owner), types.ModuleType) and (names := stores.keys() & global_names):
            return str(min(names))
    return None
