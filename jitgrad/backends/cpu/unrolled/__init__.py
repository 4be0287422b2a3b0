"""Small instructions, written out element by element for a region.

`instructions` runs each one on arrays of `scalars`, which it finds in `memory`. Work on known values is done there and
then, and a copy costs nothing. `packing` drops what no store needs, and puts the rest in vectors where that pays.
"""
