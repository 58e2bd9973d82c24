"""The live storages whose addresses a graph has put in a table. A kernel may reach them without being given them."""

import weakref
from typing import Any

STORAGES: "weakref.WeakSet[Any]" = weakref.WeakSet()
