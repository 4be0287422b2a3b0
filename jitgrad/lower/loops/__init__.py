"""Loops and branches.

Before the rest of the lowering, `motion` moves work out of scans, with `scans` and `totals`, and `pruning` drops what
other loops and branches compute in vain. At its end, `control` writes each body between jumps, with `updates`; and
`bands` lays arrays out for threads that each take some rows.
"""
