"""The runtime's allocator, called directly."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from modelbuilder.backends.cpu.calling import libraries
from tests.backends.cpu.processes import printed_by

MIB = 2**20


class Blocks:
    """One function's list."""

    def __init__(self):
        core, self._head = libraries.load("core"), ctypes.c_int64(0)
        types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        self._allocate = ctypes.CFUNCTYPE(*types)(core["mb_allocate"])
        self.free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(core["mb_free"])

    def allocate(self, size):
        return self._allocate(ctypes.addressof(self._head), size)


def churn(seed):
    rng, blocks, live = np.random.default_rng(seed), Blocks(), []
    for step in range(400):
        size = int(2 ** rng.uniform(18, 25.5))
        address, mark = blocks.allocate(size), (seed * 64 + step) % 256
        assert address % 64 == 0
        samples = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))[:: 1 - size]
        samples[:] = mark
        assert all(address + size <= start or stop <= address for start, stop, *_ in live)
        live.append((address, address + size, samples, mark))
        while len(live) > (rng.integers(40) if step < 399 else 0):
            address, _, samples, mark = live.pop(rng.integers(len(live)))
            assert all(samples == mark)
            blocks.free(address)


def test_blocks_of_many_sizes_on_several_threads_stay_apart():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


def test_a_freed_block_is_cut_up_and_joined_again():
    script = """
        from tests.backends.cpu.test_heap import MIB, Blocks

        blocks = Blocks()
        blocks.free(whole := blocks.allocate(8 * MIB))
        pieces = [blocks.allocate(2 * MIB) for _ in range(3)]
        for piece in pieces:
            blocks.free(piece)
        print(*((x - whole) // MIB for x in (*pieces, blocks.allocate(8 * MIB))))
    """
    assert printed_by(script) == ["0", "2", "4", "0"]
