"""Puts one item in each lane: an array of shape (n, 3) becomes three of shape (n,), as if it were split by hand.

Sums, products, slices and solves along the short axes are then elementwise work on one shape, which fuses into one
kernel. `grids` decides what is split, and `splitting` rewrites it.
"""

from jitgrad.lower.lanes.splitting import with_short_axes_split

__all__ = ["with_short_axes_split"]
