"""`scipy.signal`."""

from jitgrad.libraries.signal import convolutions, filters  # noqa: F401
