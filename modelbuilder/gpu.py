"""Thread-level GPU kernels."""
