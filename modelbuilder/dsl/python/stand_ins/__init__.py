"""What a kernel calls in place of a function that would misjudge, or refuse, a traced value.

numpy_stand_ins    NumPy's functions that have nothing to dispatch on
numpy_loops        those that apply the user's function, written out
python_builtins    `int`, `len`, `isinstance` and the like
elements           indexing a tuple, a string or a range
python_math        `math` and `cmath`
python_loops       the built-ins that loop, written out
python_lists       the methods of lists, `heapq` and `bisect`, written out
python_iterators   `map`, `filter` and `itertools`, written out
python_tables      the methods of dicts and sets, written out
python_strings     `%` on a string
python_dataclasses the methods that `dataclass` generates
"""
