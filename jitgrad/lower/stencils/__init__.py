"""Stencils: arrays that are put together from shifted pieces, computed in few kernels and with no copy for a border.

`np.pad`, `np.roll`, a store into `u[1:-1]` and the gradient of `u[2:]` each place a piece that lacks only a thin border
of its array. `frames` describes such pieces, `inlining` computes each where it is read, and `sweeps` joins the kernels
that walk the same grid.
"""
