"""Back ends: each takes an MLIR module, and nothing else, and runs it."""
