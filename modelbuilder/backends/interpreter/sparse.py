"""Rules for sparse operations."""
