"""`@sticky_cache`: compiles a function ahead of time, stores it on disk, and loads it without the compiler.

A call goes from `api.py` to `cache.py`, which looks for a variant whose guards (`guards/`) hold: first in memory, then
in the manifest (`manifest.py`). `runner.py` loads and runs the variant's artifact. If no variant fits, `building.py`
traces the function (`trace/`) and makes one. Only those two import Dynamo and Inductor.
"""
