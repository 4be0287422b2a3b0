"""What Numba compiles for the CPU: the entry, the runner, the matmul, and the vector code behind fused kernels."""
