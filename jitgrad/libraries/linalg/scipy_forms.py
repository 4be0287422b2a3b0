"""Importing this registers SciPy's spellings."""

import scipy.linalg

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.linalg import scipy_decompositions, scipy_functions, scipy_solvers, special_matrices  # noqa: F401

follow_names(scipy.linalg, "convolution_matrix expm_frechet leslie matmul_toeplitz solve_circulant subspace_angles")
