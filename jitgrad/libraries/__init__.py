"""SciPy, and the outlying parts of NumPy, on traced arrays. Each module here is imported on first use."""

from jitgrad.trace.libraries import DEFERRED

_FORMS: dict[str, str] = {
    "scipy.integrate": "integrate",
    "scipy.optimize": "optimize",
    "scipy.sparse": "sparse",
    "scipy.sparse.linalg": "sparse",
    "numpy.linalg": "linalg",
    "scipy.linalg": "linalg.scipy_forms",
    "scipy.special": "special",
    "scipy.stats": "stats",
}

DEFERRED.update({package: f"{__name__}.{forms}" for package, forms in _FORMS.items()})
