"""Linear algebra with the conventions of NumPy and SciPy."""
