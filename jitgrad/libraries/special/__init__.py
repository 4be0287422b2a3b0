"""`scipy.special` on traced arrays. `table` has the kinds of row, and the modules below the rows of one family each."""

from jitgrad.libraries.special import (  # noqa: F401
    analytic,
    bessel,
    beta,
    elementary,
    error,
    exponential_sums,
    factorials,
    gamma,
    hypergeometric,
    integrals,
    table,
    wrappers,
)

table.add_the_other_ufuncs()
