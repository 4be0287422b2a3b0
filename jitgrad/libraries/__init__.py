"""SciPy, and the outlying parts of NumPy, on traced arrays. Each package here is imported on first use."""

from jitgrad.libraries import poly  # noqa: F401
from jitgrad.trace.libraries import DEFERRED

_FORMS: dict[str, str] = {
    "numpy.fft": "fft.numpy",
    "numpy.linalg": "linalg",
    "numpy.polynomial": "polynomial",
    "scipy.fft": "fft.scipy",
    "scipy.fftpack": "fft.fftpack",
    "scipy.integrate": "integrate",
    "scipy.interpolate": "interpolate",
    "scipy.linalg": "linalg.scipy_forms",
    "scipy.ndimage": "ndimage",
    "scipy.optimize": "optimize",
    "scipy.signal": "signal",
    "scipy.sparse": "sparse",
    "scipy.sparse.linalg": "sparse",
    "scipy.spatial": "spatial",
    "scipy.spatial.distance": "spatial",
    "scipy.spatial.transform": "spatial",
    "scipy.special": "special",
    "scipy.stats": "stats",
    "uarray": "fft.scipy",  # which has the type of those functions
}

DEFERRED.update({package: f"{__name__}.{forms}" for package, forms in _FORMS.items()})
