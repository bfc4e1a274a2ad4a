"""What the threads of a kernel from `ModelBuilder.make_gpu_kernel` know and share."""

from .dsl.intrinsics.gpu import barrier, block_dim, block_id, grid_dim, thread_id, workgroup_memory

__all__ = ["barrier", "block_dim", "block_id", "grid_dim", "thread_id", "workgroup_memory"]
