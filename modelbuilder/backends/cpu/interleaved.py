"""A group of small matrices, one in each lane of the vector registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ...ir import dtypes, scf, symbolic
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..llvm.pointers import Number, Pointer, joined, lane, parts, shuffle
from ..llvm.unit import to_i64
from .loops import tasks

_PIECE_BYTES = 16  # shuffles are cheapest inside this much of a register, on every processor


@dataclass(frozen=True)
class _Vectors:
    """Scratch memory that is indexed by whole vectors."""

    start: Pointer
    lanes: int

    def __getitem__(self, position: Index) -> Reg:
        return (self.start + position * self.lanes).load(self.lanes)

    def __setitem__(self, position: Index, vector: Reg) -> None:
        (self.start + position * self.lanes).store(vector, whole=True)


@dataclass(frozen=True)
class Matrix:
    """A view whose element `[i, j]` is a vector across the group."""

    vectors: _Vectors | dict[Index, Reg]  # unrolled code needs no memory
    part_count: int  # 2 if complex
    shape: tuple[int, int]
    strides: tuple[int, int]
    origin: int = 0

    def _parts(self, at: tuple[Index, Index]) -> list[Index]:
        first = (self.origin + symbolic.dot(at, self.strides)) * self.part_count
        return [first + part for part in range(self.part_count)]

    def __getitem__(self, at: tuple[Index, Index]) -> Number:
        return joined([self.vectors[position] for position in self._parts(at)])

    def __setitem__(self, at: tuple[Index, Index], value: Number) -> None:
        for position, part in zip(self._parts(at), parts(value), strict=True):
            self.vectors[position] = part

    def transposed(self, really: bool = True) -> "Matrix":
        turned = replace(self, shape=self.shape[::-1], strides=self.strides[::-1])
        return turned if really else self

    def reversed(self, really: bool = True) -> "Matrix":
        """Both axes backwards, which makes an upper triangle a lower one."""
        (m, n), (down, across) = self.shape, self.strides
        last = self.origin + (m - 1) * down + (n - 1) * across
        return replace(self, strides=(-down, -across), origin=last) if really else self


class Group:
    """`lanes` consecutive matrices of a batch. Lanes past its end repeat the last matrix."""

    def __init__(self, real: DType, lanes: int, unrolled: bool, cleanup: ExitStack) -> None:
        self.real, self.lanes = real, lanes
        self._unrolled, self._cleanup = unrolled, cleanup
        self._members: list[Reg] = []

    def matrix(self, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        count = 2 if dtype is not None and dtype.kind == "c" else 1
        vectors: _Vectors | dict[Index, Reg] = {}
        if not self._unrolled:
            memory = tasks.scratch(self.real, rows * columns * count * self.lanes)
            vectors = _Vectors(self._cleanup.enter_context(memory), self.lanes)
        return Matrix(vectors, count, (rows, columns), (columns, 1))

    def move_to(self, first: Index, count: Index) -> None:
        last = to_i64(count - 1)
        self._members = [to_i64(first + i).minimum(last) for i in range(self.lanes)]

    def range(self, start: Index, stop: Index) -> Iterator[Index]:
        """A loop for a `for` statement, which is unrolled for the smallest matrices."""
        if self._unrolled:
            assert isinstance(start, int) and isinstance(stop, int)
            yield from range(start, stop)
        else:
            with scf.loop(start, stop) as counter:
                yield counter

    def number(self, value: Index | float) -> Reg:
        """`value` in every lane. Row numbers are held as floats, so that masks fit both."""
        if isinstance(value, symbolic.Poly):
            return to_i64(value).cast(self.real).broadcast((self.lanes,))
        return Reg.of(value, self.real, (self.lanes,))

    def _pieces(self, array: Pointer, matrix: Matrix) -> Iterator[tuple[Index, int, list[Pointer]]]:
        """Runs of each member's reals: the position, the length, and the addresses."""
        size = matrix.shape[0] * matrix.shape[1] * matrix.part_count
        reals = array.of(dtypes.real_part(array.dtype))
        starts = [reals + member * size for member in self._members]
        width, done = min(_PIECE_BYTES // self.real.itemsize, self.lanes), 0
        while done < size:
            if count := (size - done) // width:
                for piece in self.range(0, count):
                    position = done + piece * width
                    yield position, width, [start + position for start in starts]
            done, width = done + count * width, width // 2

    def load(self, array: Pointer, matrix: Matrix) -> None:
        """Fills `matrix` from a batch of row-major matrices."""
        for position, width, places in self._pieces(array, matrix):
            rows = [_joined([x.load(width) for x in places[row::width]]) for row in range(width)]
            for offset, vector in enumerate(_transposed_blocks(rows)):
                matrix.vectors[position + offset] = vector

    def store(self, matrix: Matrix, array: Pointer, finish: Callable[[Reg], Reg]) -> None:
        """The reverse of `load`, for `finish` of each vector."""
        for position, width, places in self._pieces(array, matrix):
            vectors = [finish(matrix.vectors[position + i]) for i in range(width)]
            rows = _transposed_blocks(vectors)
            for member, place in enumerate(places):
                row, first = rows[member % width], member - member % width
                # Not a vector of one lane: LLVM can abort when it merges such stores to the stack.
                picked = range(first, first + width)
                place.store(lane(row, first) if width == 1 else shuffle(row, row, picked))


def _joined(pieces: Sequence[Reg]) -> Reg:
    while len(pieces) > 1:
        both = range(2 * pieces[0].shape[0])
        pieces = [shuffle(a, b, both) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _transposed_blocks(rows: list[Reg]) -> list[Reg]:
    """Transposes each of the squares that lie side by side in `rows`, by interleaving."""
    width, (lanes,) = len(rows), rows[0].shape
    half = width // 2
    low = [i - i % width + i % width // 2 + i % 2 * lanes for i in range(lanes)]
    masks = (low, [i + half for i in low])
    for _ in range(half.bit_length()):
        rows = [shuffle(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    return rows
