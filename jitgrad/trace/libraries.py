"""The traced forms of a library's functions are imported when a trace first meets that library.

So a program that does not use SciPy never pays for importing it.
"""

import importlib

DEFERRED: dict[str, str] = {}  # a library's package, and the module that registers the forms of its functions


def load_forms(module: object) -> bool:
    """Imports the forms for the module so named, and tells whether there were any left to import."""
    package = ".".join(str(module).split(".")[:2])
    if (forms := DEFERRED.get(package)) is None:
        return False
    importlib.import_module(forms)
    DEFERRED.pop(package, None)  # only now, so that another thread waits for the import too
    return True
