"""What the forms of SciPy's solvers share.

The user's function is traced once, into a `Closure` that has all the traced values it reads as operands. A solver runs
on that with no gradient, mostly in SciPy itself. Its result then gets a rule that differentiates the problem, and not
the solver's steps: the implicit function theorem, Leibniz's rule, or the sensitivity equations.
"""
