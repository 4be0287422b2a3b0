"""`np.fft` and `scipy.fft`. Their forms are in separate modules, so that the first never imports SciPy."""
