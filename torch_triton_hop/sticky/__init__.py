"""`@sticky_cache`. Only a build imports the compiler, through `building.py`."""
