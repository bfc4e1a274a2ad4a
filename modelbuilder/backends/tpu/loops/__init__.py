"""Kernels that follow the program op by op: loops, branches, dynamic indices and small arrays.

buffers   views of VMEM, and with `remote` of main memory
resident  emits ops on arrays that stay in VMEM, with the rules in `array_rules`,
          `control_rules` and `vector_rules`
placing   chooses a loop's grid and windows
streamed  emits one op on arrays that do not fit in VMEM
"""

from . import array_rules, control_rules, vector_rules  # noqa: F401  (they fill the rule table)
