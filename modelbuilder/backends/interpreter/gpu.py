"""Rules for gpu operations."""
