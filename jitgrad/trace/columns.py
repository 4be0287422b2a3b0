"""A pandas table as one array of numbers, where NumPy would make it an array of objects."""

import sys
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error

_NUMERIC = frozenset({"boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"})


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.core.generic.NDFrame)


def _numbers(column: Any) -> np.ndarray:
    """A missing value becomes NaN. Text stays text, even if it spells a number."""
    array = np.asarray(column)
    if array.dtype.kind in "biufc":
        return array
    content = sys.modules["pandas"].api.types.infer_dtype(present := array[~np.asarray(column.isna())])
    if array.dtype.kind != "O" or content not in _NUMERIC:
        name = "this Series" if column.name is None else f"column {column.name!r}"
        example = f", with values such as {present[0]!r:.40}" if len(present) else ""
        advice = "leave it out, or encode it, as with pd.get_dummies, pd.factorize or pd.to_numeric"
        raise error(TraceError, f"{name} is not numeric ({column.dtype}{example}): {advice}")
    if len(present) == len(array) and content in ("boolean", "integer"):
        return array.astype(bool if content == "boolean" else np.int64)
    return column.astype(object).to_numpy(np.float64, na_value=np.nan)


def table_array(table: Any) -> np.ndarray:
    """The values of a Series or a DataFrame, in a dtype that all its columns fit."""
    if table.ndim == 1:
        return _numbers(table)
    dtypes = set(table.dtypes)
    if all(isinstance(x, np.dtype) and x.kind in ("b" if len(dtypes) == 1 else "") + "iufc" for x in dtypes):
        return np.asarray(table)
    return np.stack([_numbers(column) for _, column in table.items()], 1)
