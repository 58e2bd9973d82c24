"""Dynamo applies the traced code's changes to Python objects after the graph has run. Code that runs earlier, during
tracing or inside the graph, would not see them.
"""

from collections.abc import Collection
from typing import Any


def changed_by_traced_code(tx: Any, identities: Collection[int], global_names: Collection[str]) -> str | None:
    """The name of one of these objects or globals, if a change to it is pending."""
    effects = tx.output.side_effects
    tracked = effects.id_to_variable
    for identity in tracked.keys() if global_names else tracked.keys() & identities:
        variable = tracked[identity]
        is_used = identity in identities or getattr(variable.source, "global_name", None) in global_names
        if is_used and effects.is_modified(variable):
            return str(variable.source.name)
    return None
