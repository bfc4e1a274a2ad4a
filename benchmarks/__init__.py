"""The benchmarks. `python -m benchmarks --help` says how to run them.

A module here takes part by defining `BENCHMARKS`, which maps each row's name to a function that
sets it up and returns a `Race` or a `Figure` from `harness`.
"""
