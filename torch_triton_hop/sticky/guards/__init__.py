"""The guards of a variant: all that its result depends on, and how a call is checked against that.

Dynamo's guards cannot serve, because loading them imports Dynamo. These are simpler: they cover every value that the
function can reach, whether it reads the value or not, and a build refuses what they cannot cover.

`walk.py` says what the children of each kind of Python value are. From that, `state.py` makes the guards that a
manifest stores, and `fast_check.py` the key that a warm call looks up. `shapes.py` guards the sizes of tensors.
"""
