"""A quick test that nothing in some values has been assigned."""

import collections
import contextvars
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from ...description.kernel_id import current_digest, layers, same_configs
from . import walk

# Python takes quadratic time to compile a function with many variables.
_VALUES_PER_TEST, _LONGEST_UNPACKED = 16, 32


def watch(values: Sequence[Any], unreferenced: Any = None) -> Callable[[], bool]:
    """A function that tells whether the values still have the parts that they have now.

    `values` must include each other's parts. No reference to `unreferenced`, one of them, is kept.
    """
    starts = range(0, len(values), _VALUES_PER_TEST)
    tests = [_test(values[start : start + _VALUES_PER_TEST], unreferenced) for start in starts]
    kernels = [each for each in values if isinstance(each, KernelInterface)]
    tests += map(_kernel_test, kernels)
    return tests[0] if len(tests) == 1 else lambda: all(test() for test in tests)


def _kernel_test(kernel: Any) -> Callable[[], bool]:
    *outer, inner = layers(kernel)
    digest, tuners = current_digest(inner), [same_configs(each) for each in outer if isinstance(each, Autotuner)]
    return lambda: current_digest(inner) == digest and all(test() for test in tuners)


def _test(values: Sequence[Any], unreferenced: Any) -> Callable[[], bool]:
    views = [view for value in values for view in _live_views(value)]
    attributes = [each for value in values if value is not unreferenced for each in _attributes(value)]
    contents = [item for view in views for item in (view if len(view) <= _LONGEST_UNPACKED else [list(view)])]
    contents += (getattr(*each) for each in attributes)
    make_test = _test_maker(tuple(map(len, views)), len(attributes))
    return make_test(*views, *(part for each in attributes for part in each), *contents)


def can_watch(value: Any) -> bool:
    """Whether `watch` would see each change of the value.

    An empty cell cannot be read. An array's contents have no identity, and those of the other two types are the
    thread's.
    """
    if walk.is_users_function(value):
        return all(cell != walk.EMPTY_CELL for cell in value.__closure__ or ())
    return not isinstance(value, numpy.ndarray | contextvars.ContextVar | threading.local)


_TEST = """
def make_test({parameters}):
    def test():
        try:
            {checks}
        except (AttributeError, ValueError):  # something has been deleted, or a length has changed
            return False
        return True
    return test
"""


@functools.lru_cache(maxsize=256)
def _test_maker(lengths: tuple[int, ...], attributes: int) -> Any:
    """Generates the test for views of these lengths and this many attributes.

    Straight-line code takes a third of the time of any loop. Only numbers go into its text.
    """
    parameters, checks, olds = [f"view{index}" for index in range(len(lengths))], ["pass"], itertools.count()
    for index, length in enumerate(lengths):
        if length > _LONGEST_UNPACKED:
            same = f"len(view{index}) == {length} and all(map(is_, view{index}, old{next(olds)}))"
            checks.append(f"if not ({same}): return False")
            continue
        news = [f"new{each}" for each in range(length)]
        checks.append(f"[{', '.join(news)}] = view{index}" if length else f"if view{index}: return False")
        checks += [f"if {new} is not old{next(olds)}: return False" for new in news]
    for index in range(attributes):
        parameters += f"owner{index}", f"name{index}"
        checks.append(f"if getattr(owner{index}, name{index}) is not old{next(olds)}: return False")
    parameters += (f"old{index}" for index in range(next(olds)))
    namespace: dict[str, Any] = {"is_": operator.is_}
    exec(_TEST.format(parameters=", ".join(parameters), checks="\n            ".join(checks)), namespace)
    return namespace["make_test"]


def _live_views(value: Any) -> list[Collection[Any]]:
    if isinstance(value, type) or walk.opener(type(value)) is walk.open_tensor:
        is_library_class = isinstance(value, type) and not walk.open_class(value)[1]
        return [] if is_library_class else [vars(value).values()]
    views: list[Collection[Any]] = [each.values() for each in walk.attribute_dicts(value)]
    if isinstance(value, dict | types.MappingProxyType):
        return [*views, value.keys(), value.values()]
    return [*views, value] if isinstance(value, list | set | collections.deque) else views


def _attributes(value: Any) -> list[tuple[Any, str]]:
    """The owner and name of each of the value's parts that no dict holds."""
    if walk.is_users_function(value):
        cells = [(cell, "cell_contents") for cell in value.__closure__ or ()]
        return [*cells, *((value, name) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    if walk.has_attributes(value):
        return [(value, name) for name in ("__class__", "__dict__", *walk.slots(type(value))) if hasattr(value, name)]
    return []
