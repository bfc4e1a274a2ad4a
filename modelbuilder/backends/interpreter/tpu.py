"""Rules for tpu operations."""
