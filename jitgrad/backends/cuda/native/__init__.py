"""What Numba compiles for the GPU. `intrinsics` is the thin layer that the simulator replaces with `simulated`."""
