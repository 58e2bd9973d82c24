"""Adds to a repro script the lines that install the plugin and define the kernels of its graph."""

import base64
import textwrap
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule

from ...description.constants import named_class
from ...description.launch import Description, kernels_named_in, names_under
from ...ops.graph_utils import all_nodes, uses_plugin_ops
from ...ops.hop import LaunchOperator
from . import unpacking
from .packing import Source, pack

_Named = tuple[str, str, Any]  # the kind, the name in a description, and the object

_INSTALL = "import torch_triton_hop\ntorch_triton_hop.install()\n"
_LOAD = "exported_program = torch.export.load("


def patch_module_to_string(original_convert: Callable[..., str]) -> Any:
    """For the scripts of Dynamo's and Inductor's graphs."""

    def convert(module: Any, *args: Any, **kwargs: Any) -> str:
        return _preamble(module) + original_convert(module, *args, **kwargs)

    return staticmethod(convert)


def patch_exported_program_repro(original_generate: Callable[..., str]) -> Callable[..., str]:
    """For the scripts of AOTInductor's minifier."""

    def generate(program: Any, *args: Any, **kwargs: Any) -> str:
        return original_generate(program, *args, **kwargs).replace(_LOAD, _preamble(program.graph_module) + _LOAD, 1)

    return generate


def _preamble(module: GraphModule) -> str:
    if not uses_plugin_ops(module):
        return ""
    texts = {node.args[0] for node in all_nodes(module) if isinstance(node.target, LaunchOperator)}
    try:
        return f"\n{_INSTALL}{_definitions(list(_named_in(texts))) if texts else ''}"
    except Exception as error:  # torch writes a script for every graph, so this must not end a compilation
        return f"\n{_INSTALL}# The kernels are imported, because they cannot be written out: {str(error)[:200]!a}\n"


def _named_in(texts: set[str]) -> Iterator[_Named]:
    yield from (("kernel", str(each), each.resolve()) for each in kernels_named_in(texts))
    descriptions = map(Description.from_text, texts)
    tuners = {each.tuning.tuner: each.kernel for each in descriptions if each.tuning is not None}
    for tuner in sorted(tuners, key=lambda each: (each.digest, each.ordinal)):
        yield "tuner", str(tuner), tuner.resolve(tuners[tuner])
    yield from (("class", name, named_class(name)) for name in names_under(texts, "enum", "record"))


def _definitions(named: list[_Named]) -> str:
    sources, data = pack(named)
    state = "\n".join(textwrap.wrap(base64.b64encode(zlib.compress(data)).decode(), 116))
    return (
        f"import {unpacking.__name__}\n"
        f"{unpacking.__name__}.{unpacking.restore.__name__}(version={unpacking.FORMAT_VERSION}, sources=[\n"
        f"{''.join(map(_literal, sources))}"
        f"], checksum={unpacking.checksum_of(each.text for each in sources)!r},\n"
        "# The constants, configs and other objects that these functions use, as a pickle.\n"
        f"state='''\n{state}\n''')\n"
    )


def _literal(source: Source) -> str:
    lines = (each.encode("unicode_escape").decode().replace("'''", r"\'\'\'") for each in source.text.split("\n"))
    text = "\n".join(lines).removesuffix("\n")
    return f"# {source.origin!a}\n'''\\\n{text}\n''',\n"
