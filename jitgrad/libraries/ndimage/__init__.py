"""`scipy.ndimage`."""

from jitgrad.libraries.ndimage import filters, sampling  # noqa: F401
