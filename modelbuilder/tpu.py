"""TPU vector operations."""
