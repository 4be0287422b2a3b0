"""A loop whose steps do not depend on each other becomes array code, before it is differentiated.

`steps` runs a body for all the steps at once, as `vmap` would. `places` tells from the indices whether two steps can
touch the same element, and turns an evenly spaced index into a slice. `scatters` keeps additions at computed places in
the loop's order. A nest is taken from the inside out.
"""

from jitgrad.follow.independent.steps import INDEX_OF_LOOP, at_once, is_counted

__all__ = ["INDEX_OF_LOOP", "at_once", "is_counted"]
