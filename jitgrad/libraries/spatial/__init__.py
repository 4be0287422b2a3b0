"""`scipy.spatial`."""

from scipy import spatial

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.spatial import distance, rotations  # noqa: F401

follow_names(spatial, "procrustes")
follow_names(spatial.distance, "jensenshannon")
