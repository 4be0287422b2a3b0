"""`scipy.ndimage`."""

from scipy import ndimage

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.ndimage import filters, ranks, sampling  # noqa: F401

follow_names(ndimage, "center_of_mass gaussian_gradient_magnitude gaussian_laplace rotate")
