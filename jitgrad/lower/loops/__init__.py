"""Loops and branches.

First, at every depth, `flattening` removes the loops and branches that need not be, and `pruning` drops what the others
compute in vain. Then `motion` moves work out of scans, with `scans`, `counters`, `masks` and `totals`. At the end of
the lowering, `control` writes each body between jumps, with `updates`, `rotation` and `heaps`; and `bands` lays arrays
out for threads that each take some rows.
"""
