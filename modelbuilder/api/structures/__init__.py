"""Python's containers and objects, on their way into a kernel and out of it.

containers    takes one container or object apart, and makes another
long_lists    packs a long list of numbers into arrays
constants     says when two constants may share code
trees         flattens nested arguments and results
attributes    leaves out those that a function does not read
surroundings  what it reaches other than through its arguments
results       what it returned, and what it rebound in its arguments
"""
