"""Rules for lapack operations."""
