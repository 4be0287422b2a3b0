"""What the kernels of the CPU and of CUDA are both written in. It needs Numba, so only a cache miss imports it."""
