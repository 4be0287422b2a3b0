"""Filters that pick one value from each window."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from jitgrad.libraries.forms import expect, form_of
from jitgrad.libraries.ndimage.arguments import delivered, each_axis, padding, reach
from jitgrad.libraries.windows import padded
from jitgrad.trace.array import as_array


def _picking(pick: Callable[[Any], Any]) -> Callable[..., Any]:
    """The filter that applies a function to windows, which lie on the last axis."""

    def form(
        input: Any,
        size: Any = None,
        footprint: Any = None,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
    ) -> Any:
        x = as_array(input)
        expect(size is not None or footprint is not None, "a filter needs a size or a footprint")
        mask = np.ones(each_axis(size, x.ndim), bool) if footprint is None else np.asarray(footprint, bool)
        expect(mask.ndim == x.ndim and mask.any(), f"this footprint of shape {mask.shape} cannot filter {x.ndim} axes")
        widths = list(map(reach, mask.shape, each_axis(origin, x.ndim)))
        windows = np.lib.stride_tricks.sliding_window_view(padded(x, widths, padding(mode), cval), mask.shape)
        windows = windows.reshape(*x.shape, mask.size)
        return delivered(pick(windows if mask.all() else windows[..., mask.ravel()]), output)

    return form


form_of(ndimage.maximum_filter)(_picking(lambda windows: windows.max(-1)))
form_of(ndimage.minimum_filter)(_picking(lambda windows: windows.min(-1)))
form_of(ndimage.median_filter)(_picking(lambda windows: np.sort(windows)[..., windows.shape[-1] // 2]))


@form_of(ndimage.rank_filter)
def rank_filter(input: Any, rank: int, *args: Any, **options: Any) -> Any:
    return _picking(lambda windows: np.sort(windows)[..., rank])(input, *args, **options)
