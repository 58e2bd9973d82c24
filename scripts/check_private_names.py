"""Checks that the private names of torch and Triton are used only in the folders that adapt them.

Any other file gets such a name from torch_triton_hop/compat/private.py.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "torch_triton_hop"

_DYNAMO = ("capture/dynamo", "capture/guards", "capture/autograd", "capture/trace_through")
# For each private part, the folders that build on it. compat/ may use them all.
ADAPTERS = {
    "torch._dynamo": _DYNAMO,
    "torch._guards": _DYNAMO,
    "torch._functorch": ("ops",),
    "torch._higher_order_ops": ("ops",),
    "torch._subclasses.functional_tensor": ("ops",),
    "torch._inductor": ("inductor",),
    "triton._C": ("runtime/interpreter",),
    "triton.runtime.interpreter": ("runtime/interpreter",),
}
# PyTorch documents these for its users, underscore or not.
DOCUMENTED = (
    "torch.utils._pytree",
    "torch.ops",
    *(f"torch._{each}.config" for each in ("dynamo", "functorch", "inductor")),
)


def dotted_names(node: ast.AST) -> Iterator[tuple[int, str]]:
    """What is imported, and each whole chain of attributes, with its line."""
    if isinstance(node, ast.Import):
        yield from ((node.lineno, each.name) for each in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield from ((node.lineno, f"{node.module}.{each.name}") for each in node.names)
    elif isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
        yield node.lineno, name
    else:
        for child in ast.iter_child_nodes(node):
            yield from dotted_names(child)


def is_within(name: str, parent: str) -> bool:
    return f"{name}.".startswith(f"{parent}.")


def is_allowed(name: str, file: Path) -> bool:
    is_private = re.match(r"(torch|triton)(\.\w+)*\._(?!_)", name)
    if not is_private or any(is_within(name, each) for each in DOCUMENTED):
        return True
    folders = ["compat", *(each for part, folders in ADAPTERS.items() if is_within(name, part) for each in folders)]
    return any(map(file.is_relative_to, folders))


def misplaced(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        for line, name in dotted_names(ast.parse(path.read_text())):
            if not is_allowed(name, path.relative_to(package)):
                yield f"{path}:{line}: `{name}` is private. Get it from compat/private.py."


if __name__ == "__main__":
    sys.exit("\n".join(misplaced(PACKAGE)) or 0)
