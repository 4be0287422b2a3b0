"""`scipy.special` on traced arrays. `table` has the kinds of row, and each other module the rows of one family."""

from jitgrad.libraries.special import beta, error, gamma, table

table.add_the_other_ufuncs()

__all__ = ["beta", "error", "gamma", "table"]
