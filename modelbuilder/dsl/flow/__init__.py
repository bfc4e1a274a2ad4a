"""Control flow on run-time values. Python traces each body once, and slots carry the names.

attempts   tracing that can be taken back, and done another way
numbers    the one type for numbers that arrive by different paths
choices    what a name holds when the paths disagree: None or a value, one of some strings
successors what stands for a container that has moved into the program's memory
items      how a list there lays out its items
lists      such a list, or a deque; `nested` has lists of lists, and `tables` dicts and sets
moves      when one of Python's containers moves there
carriers   how a name's value gets from the end of one region to the start of another
renames    what keeps a container that is carried from being seen under two names
planning   which carrier the values on the paths need
joins      where paths meet; a jump leaves the rest of its block under a flag
raising    an exception in a region becomes a check
branches   `if`, and the expressions that choose
generators iterators that a loop can take over
sequences  what a loop can count through
headers    what a loop carries from one iteration to the next
real_loops the ops of a loop
loops      `for` and `while`, real or unrolled
parallel   `mb.prange`, and its reductions
parameters how a function that calls itself is given its arguments
relays     how its results get back
recursion  such a function, where inlining would not end
"""
