"""Sorting, and cumulative sums and products."""
