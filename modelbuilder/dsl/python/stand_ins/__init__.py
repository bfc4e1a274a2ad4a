"""What a kernel calls in place of a function that would misjudge, or refuse, a traced value.

numpy_stand_ins  NumPy's functions that have nothing to dispatch on
python_builtins  `int`, `len`, `isinstance` and the like
python_math      `math` and `cmath`
python_loops     the built-ins that loop, written out
python_iterators `map`, `filter` and `itertools`, written out
python_tables    the methods of dicts and sets, written out
"""
