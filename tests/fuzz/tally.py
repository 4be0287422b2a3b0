"""Counts the programs that pass, by how much their passing says."""

from collections import Counter

import numpy as np

# An error up to this share of an array's largest element is plain rounding, by the coarsest dtype of the program.
PLAIN = {np.dtype("float32"): 1e-4, np.dtype("float64"): 1e-8}
MOST_WEAK = 0.03  # the share of passes that may rest on more than that, or on a comparison that was skipped
PASSES = ("tight", "rounded", "widened", "skipped")
FEWEST_JUDGED = 250  # programs; the share in fewer is mostly chance


class Tally(Counter):
    """Each program counts as `failed`, or else as the last of these that holds for any of its results.

    - `tight`: right to a few roundings of each element.
    - `rounded`: within the rounding errors that the program gathers, and within `PLAIN`.
    - `widened`: further off than `PLAIN`, and excused because the program is ill-conditioned or on a jump.
    - `skipped`: it has no element to compare, or gives NaN or an error at a degenerate point.
    """

    @property
    def passes(self):
        return self.total() - self["failed"]

    @property
    def weak_share(self):
        return (self["widened"] + self["skipped"]) / max(self.passes, 1)

    @property
    def too_weak(self):
        return self.total() >= FEWEST_JUDGED and self.weak_share > MOST_WEAK

    def __str__(self):
        kinds = ", ".join(f"{self[x]} {x}" for x in ("failed", *PASSES))
        share = f"{self.weak_share:.1%} of the passes are widened or skipped, and at most {MOST_WEAK:.0%} may be"
        return f"{self.total()} programs: {kinds}. {share}"
