"""Differential checks and Hypothesis strategies."""
