"""Users' own loops: fewer checks, and iterations that run side by side.

survey        what a loop touches, and which of its checks can be made once, beforehand
records       the variables in which it keeps a minimum or a maximum
independence  whether its iterations may run in any order
costs         roughly what its ops take
divergence    what differs between neighbouring iterations, and whether lanes would pay
lockstep      runs neighbouring iterations in the lanes of vectors
masks         truths in those lanes
counted       the rule for counted loops, which chooses among these
"""
