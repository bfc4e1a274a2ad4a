"""Sparse matrices as values: SciPy's operators on three arrays and a shape."""

import copy
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ...errors import ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, routines, symbolic, trace
from ...ir.sparse_routines import Format
from ..arrays import creation
from ..core import operands
from ..core.values import Value, as_index, describe, from_index
from . import sparse_entries, sparse_routines
from .sparse_routines import Pattern

_DENSE_IT = "Use @, +, -, *, .T and .data, or convert with .toarray()."


def is_scipy(x: Any) -> bool:
    module = sys.modules.get("scipy.sparse")  # if it is not loaded, nothing has come from it
    return module is not None and module.issparse(x)


def _or_scipy(method: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a method to SciPy when nothing traced takes part."""

    @functools.wraps(method)
    def either(self: "Sparse", *args: Any, **kwargs: Any) -> Any:
        if self._pattern is not None or any(map(_is_traced, args)):
            return method(self._traced(), *args, **kwargs)
        return self._in_scipy(method.__name__, *args, **kwargs)

    return either


def _is_traced(x: Any) -> bool:
    return x._pattern is not None if isinstance(x, Sparse) else isinstance(x, Value)


def _only_scipy(name: str) -> Callable[..., Any]:
    def refuse(self: "Sparse", *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{name} is not supported on a traced sparse matrix", fix=_DENSE_IT)

    refuse.__name__ = name
    return _or_scipy(refuse)


class Sparse:
    """What the formats share. A matrix of traced arrays is checked when it is made."""

    format: ClassVar[str]
    _stored_as: ClassVar[Format]
    ndim = 2
    __array_ufunc__ = None  # so that `x @ a` comes here
    __hash__ = object.__hash__

    shape: tuple[Any, ...]
    _data: Any
    _indices: list[Any]  # until it is traced
    _pattern: Pattern | None = None  # None until it is traced
    _transposed = False  # the pattern is that of the transpose
    _converted_from = ""  # SciPy's format, if these arrays are only a copy of its entries
    _is_matrix = False  # like SciPy's matrices, and unlike its arrays, it takes * to mean @

    def __init__(self, arrays: Any, shape: Any = None) -> None:
        if is_scipy(arrays):
            self._is_matrix = sys.modules["scipy.sparse"].isspmatrix(arrays)
            if arrays.ndim != 2:
                raise UnsupportedError(f"a sparse array needs two axes, not {arrays.ndim}")
            source = arrays.asformat(self.format)
            self._converted_from = "" if arrays.format in _CLASSES else arrays.format.upper()
            names = sparse_routines.INDEX_NAMES[self._stored_as]
            arrays = (source.data, *(getattr(source, name) for name in names))
            shape = source.shape if shape is None else shape
        is_tuple = isinstance(arrays, tuple | list)
        parts = [arrays[0], *arrays[1]] if is_tuple and len(arrays) == 2 else arrays
        if (
            not is_tuple
            or len(parts) != 3
            or not isinstance(shape, tuple | list)
            or len(shape) != 2
        ):
            listed = "indices, indptr" if self._stored_as == "csr" else "(row, col)"
            name = type(self).__name__
            fix = f"Write {name}((data, {listed}), shape=(rows, columns))."
            raise TraceError(f"{name} needs three arrays and two sizes, or a SciPy matrix", fix=fix)
        self._data, *self._indices = (np.array(x) if isinstance(x, list) else x for x in parts)
        self.shape = tuple(n if isinstance(n, Value) else operator.index(n) for n in shape)
        if any(isinstance(x, Value) for x in (*parts, *shape)):
            self._trace(trace.current().bounds_check)
        _introduce_to_jax()

    def _trace(self, check: bool) -> None:
        self._data, first, second = map(operands.as_array, (self._data, *self._indices))
        shape = creation.new_shape(self.shape, dtypes.BOOL)
        self.shape = tuple(map(from_index, shape))
        stored = shape[::-1] if self._transposed else shape
        sparse_routines.require_fit(self._stored_as, stored, self._data, first, second)
        self._pattern = Pattern.of(self._stored_as, stored, self._data._shape[0], first, second)
        if check:
            sparse_routines.check(self._pattern)

    def _traced(self) -> Self:
        """This matrix, with its arrays as constants if they are not traced."""
        if self._pattern is not None:
            return self
        traced = copy.copy(self)
        traced._trace(check=True)
        return traced

    @classmethod
    def _of(
        cls, pattern: Pattern, data: Any, is_matrix: bool = False, transposed: bool = False
    ) -> Self:
        made = object.__new__(cls)
        made._pattern, made._data, made._is_matrix = pattern, data, is_matrix
        made._transposed = transposed
        made.shape = tuple(map(from_index, pattern.shape[::-1] if transposed else pattern.shape))
        return made

    def _with(self, data: Any) -> Self:
        assert self._pattern is not None
        return self._of(self._pattern, data, self._is_matrix, self._transposed)

    def _arrays(self) -> list[Any]:
        indices = self._indices if self._pattern is None else self._pattern.arrays()
        return [
            self._data,
            *(indices[::-1] if self._transposed and self.format == "coo" else indices),
        ]

    def _own_arrays(self) -> list[Any]:
        """`_arrays`, for uses in which a copy in another format would not do."""
        if self._converted_from:
            message = (
                f"a kernel has only a CSR copy of the arrays of a {self._converted_from} matrix"
            )
            raise UnsupportedError(message, fix="To read or write them, pass a.tocsr().")
        return self._arrays()

    def _scipy(self) -> Any:
        import scipy.sparse  # slow to import

        data, *indices = map(np.asarray, self._arrays())
        make = getattr(scipy.sparse, self.format + ("_matrix" if self._is_matrix else "_array"))
        try:
            made = make((data, indices) if self.format == "coo" else (data, *indices), self.shape)
            if self.format != "coo":
                made.check_format()  # SciPy's own loops trust the indices
        except ValueError as error:
            raise ShapeError(f"{self!r} is not a valid sparse matrix: {error}") from None
        return made

    def _in_scipy(self, name: str, *args: Any, **kwargs: Any) -> Any:
        others = (x._scipy() if isinstance(x, Sparse) else x for x in args)
        result = getattr(self._scipy(), name)(*others, **kwargs)
        return from_scipy(result) if is_scipy(result) else result

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dtypes.describe(np.dtype(self.dtype), self.shape)}>"

    def __getattr__(self, name: str) -> Any:
        if name in (names := sparse_routines.INDEX_NAMES[self._stored_as]):
            return self._own_arrays()[1 + names.index(name)]
        if name.startswith("_"):
            raise AttributeError(name)
        if self._pattern is not None:
            raise _MissingError(f"a traced sparse matrix has no '{name}'", fix=_DENSE_IT)
        found = getattr(self._scipy(), name)
        return functools.partial(self._in_scipy, name) if callable(found) else found

    @property
    def data(self) -> Any:
        return self._own_arrays()[0]

    @data.setter
    def data(self, new: Any) -> None:
        if new is not self._data:  # `a.data *= 2` assigns the array to itself
            fix = "Assign to a.data[...], or make a new matrix."
            raise TraceError("the arrays of a sparse matrix cannot be replaced", fix=fix)

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def nnz(self) -> Any:
        """The number of stored entries, explicit zeros among them."""
        return self._data.shape[0] if self.format == "coo" else self._arrays()[2][-1].item()

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    def transpose(self) -> "Sparse":
        other = {"csr": CSC, "csc": CSR, "coo": COO}[self.format]
        if (pattern := self._pattern) is None:
            data, *indices = self._arrays()
            made = other((data, *indices[:: -1 if other is COO else 1]), self.shape[::-1])
            made._is_matrix = self._is_matrix
            return made
        made = other._of(pattern, self._data, self._is_matrix, not self._transposed)
        made._converted_from = self._converted_from
        return made

    @_or_scipy
    def toarray(self) -> Any:
        """The dense matrix. Repeated entries are added."""
        assert self._pattern is not None
        dense = sparse_routines.todense(self._pattern, self._data)
        return dense.T if self._transposed else dense

    def todense(self) -> Any:
        return self.toarray()

    def dot(self, x: Any, *, compute_dtype: Any = None) -> Any:
        """`self @ x`, computed and returned in `compute_dtype` if that is given."""
        if compute_dtype is None:
            return self @ x if np.ndim(x) else self * x
        dtype = dtypes.canonical(compute_dtype)
        if not np.can_cast(
            dtypes.widened(operands.result_type(self, x)), dtypes.widened(dtype), "same_kind"
        ):
            raise TraceError(f"cannot multiply {self!r} by {describe(x)} in {dtype}")
        if self._pattern is None and not _is_traced(x):
            return self.astype(dtype) @ x.astype(dtype)
        return self._traced()._times(x, dtype)

    def _times(self, x: Any, dtype: Any = None) -> Any:
        if isinstance(x, Sparse) or is_scipy(x):
            fix = "Multiply by the dense operand first, a @ (b @ x), or use b.toarray()."
            raise UnsupportedError("a product of two sparse matrices is not supported", fix=fix)
        assert self._pattern is not None
        x = operands.as_array(x)
        dtype = operands.result_type(self, x) if dtype is None else dtype
        return sparse_routines.product(self._pattern, self._data, x, self._transposed, dtype)

    @_or_scipy
    def __matmul__(self, x: Any) -> Any:
        return self._times(x)

    @_or_scipy
    def __rmatmul__(self, x: Any) -> Any:
        return self.T._times(x if isinstance(x, Sparse) else operands.as_array(x).T).T

    def _scaled(self, operation: Callable[[Any, Any], Any], factor: Any) -> Self:
        if isinstance(factor, Sparse) or np.ndim(factor):
            message = f"a sparse matrix can be divided only by a number, not by {describe(factor)}"
            raise UnsupportedError(message, fix=_DENSE_IT)
        return self._with(operation(self._data, factor))

    def _entries(self, data: Any = None) -> sparse_entries.Entries:
        assert self._pattern is not None
        values, *at = sparse_entries.coordinates(
            self._pattern, self._data if data is None else data
        )
        return (values, at[1], at[0]) if self._transposed else (values, at[0], at[1])

    def _merged(self) -> Any:
        assert self._pattern is not None
        return sparse_entries.merged(self._pattern, self._data)

    def _combined(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        """An elementwise operation with another sparse matrix, in the format that SciPy gives."""
        other = (other if isinstance(other, Sparse) else from_scipy(other))._traced()
        if self.format == "csc":
            return self.T._combined(operation, other.T).T
        message = "sparse matrices of the sizes {} and {} cannot be combined"
        rows, columns = (
            routines.require_equal(as_index(a), as_index(b), ShapeError, message)
            for a, b in zip(self.shape, other.shape, strict=True)
        )
        made = sparse_entries.combined(
            operation, (rows, columns), self._entries(), other._entries()
        )
        return CSR._of(*made, self._is_matrix)

    def _added(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, Sparse) or is_scipy(other):
            return self._combined(operation, other)
        if np.ndim(other):
            dense = np.broadcast_to(operands.as_array(other), self.shape)
            # Only in a sum does SciPy widen repeated entries before it adds them.
            dtype = operands.result_type(self, dense) if operation is operator.add else self.dtype
            return operation(self.astype(dtype).toarray(), dense)
        if isinstance(other, Value) or other != 0:
            raise UnsupportedError("a number cannot be added to a sparse matrix", fix=_DENSE_IT)
        return self._with(operation(self._data, self.dtype.type(0)))

    @_or_scipy
    def __add__(self, other: Any) -> Any:
        return self._added(operator.add, other)

    __radd__ = __add__

    @_or_scipy
    def __sub__(self, other: Any) -> Any:
        return self._added(operator.sub, other)

    @_or_scipy
    def __rsub__(self, other: Any) -> Any:
        return self._added(lambda ours, theirs: theirs - ours, other)

    @_or_scipy
    def multiply(self, other: Any) -> Any:
        """The elementwise product with a number, a dense array or a sparse matrix."""
        if isinstance(other, Sparse) or is_scipy(other):
            return self._combined(operator.mul, other)
        if not np.ndim(other):
            return self._scaled(operator.mul, other)
        _, rows, columns = self._entries()
        factors = np.broadcast_to(operands.as_array(other), self.shape)[rows, columns]
        # SciPy adds a COO matrix's repeated entries first, and in their own dtype.
        data = self._merged() if self.format == "coo" and self.dtype.kind in "biu" else self._data
        values = self._entries(data * factors)[0]
        pattern = Pattern.of("coo", operands.as_shape(self.shape), values._shape[0], rows, columns)
        return COO._of(pattern, values, self._is_matrix)

    @_or_scipy
    def __mul__(self, x: Any) -> Any:
        return self @ x if self._is_matrix and np.ndim(x) else self.multiply(x)

    @_or_scipy
    def __rmul__(self, x: Any) -> Any:
        return x @ self if self._is_matrix and np.ndim(x) else self.multiply(x)

    @_or_scipy
    def __truediv__(self, x: Any) -> Any:
        # SciPy divides in double precision wherever that loses nothing.
        wide = (
            self.astype(np.promote_types(self.dtype, np.float64))
            if self.dtype.kind != "c"
            else self
        )
        return wide._scaled(operator.truediv, x)

    def __imul__(self, x: Any) -> Any:  # type: ignore[misc]
        return self * x if np.ndim(x) else self._in_place(operator.imul, x)

    def __itruediv__(self, x: Any) -> Any:  # type: ignore[misc]
        return self / x if np.ndim(x) else self._in_place(operator.itruediv, x)

    def _in_place(self, operation: Callable[[Any, Any], Any], factor: Any) -> Self:
        if self._pattern is None and trace.is_tracing():
            raise TraceError("a captured sparse matrix is a constant, and cannot be written")
        operation(self.data, factor)
        return self

    @_or_scipy
    def __neg__(self) -> Any:
        return self._with(-self._data)

    @_or_scipy
    def astype(self, dtype: Any) -> Any:
        converted = self._with(self._data.astype(dtype))
        if np.can_cast(self.dtype, dtype, "same_kind"):
            return converted
        return self._with(converted._merged())  # SciPy adds repeated entries in the new dtype

    @_or_scipy
    def __abs__(self) -> Any:
        return self._with(abs(self._merged()))

    @_or_scipy
    def conjugate(self) -> Any:
        return self._with(self._data.conj())

    conj = conjugate

    @_or_scipy
    def copy(self) -> Any:
        return self._with(self._data.copy())

    @_or_scipy
    def sum(self, axis: Any = None, dtype: Any = None) -> Any:
        """The sum of all entries, or the dense sums along an axis."""
        if dtype is not None:
            return self.astype(dtype).sum(axis).astype(dtype)
        dtype = self._data[:0].sum().dtype
        matrix = self.T if axis is not None and operands.as_axis(axis, 2) == 0 else self
        if axis is None and dtype != self.dtype:  # SciPy adds repeated entries in their own dtype
            matrix = self._with(self._merged())
        sums = matrix @ creation.ones(matrix.shape[1], dtype)
        if axis is None:
            return sums.sum()
        return np.expand_dims(sums, axis) if self._is_matrix else sums

    @_or_scipy
    def mean(self, axis: Any = None) -> Any:
        """The mean of all elements, zeros included, or the dense means along an axis."""
        height, width = self.shape
        count = height * width if axis is None else self.shape[operands.as_axis(axis, 2)]
        dtype = dtypes.F64 if self.dtype.kind in "biu" else self.dtype
        return (self.astype(dtype) * (1.0 / count)).sum(axis)

    @_or_scipy
    def diagonal(self, k: int = 0) -> Any:
        data, rows, columns = self._entries()
        k, (height, width) = operator.index(k), operands.as_shape(self.shape)
        length = symbolic.minimum(height + min(k, 0), width - max(k, 0))
        size = from_index(symbolic.maximum(length, 0))
        sums = creation.zeros(size + 1, self.dtype)  # the last takes all that is off the diagonal
        np.add.at(sums, np.where(columns - rows == k, np.minimum(rows, columns), size), data)
        return sums[:-1]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise UnsupportedError(f"this needs a dense array, not {self!r}", fix=_DENSE_IT)


for _name in ("pow", "getitem", "bool", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Sparse, f"__{_name}__", _only_scipy(f"__{_name}__"))


class _MissingError(UnsupportedError, AttributeError):
    pass


class CSR(Sparse):
    """Compressed sparse rows: `CSR((data, indices, indptr), shape)`, as in SciPy.

    The arrays may be traced. Outside a kernel they may be anything that a kernel takes, such as
    JAX arrays or specs, and the matrix is then an argument.

    >>> @mb.kernel
    ... def scaled(data, x):
    ...     return mb.sparse.CSR((data, [1, 0], [0, 1, 2]), shape=(2, 2)) @ x
    >>> scaled(np.array([2.0, 3.0]), np.array([1.0, 10.0]))
    array([20.,  3.])
    """

    format = _stored_as = "csr"


class CSC(Sparse):
    """Compressed sparse columns: the transpose of a CSR matrix."""

    format, _stored_as, _transposed = "csc", "csr", True


class COO(Sparse):
    """Coordinates, in any order: `COO((data, (row, col)), shape)`, as in SciPy.

    >>> mb.kernel(lambda a: a.toarray())(mb.sparse.COO(([1, 2], ([0, 0], [1, 1])), shape=(1, 2)))
    array([[0, 3]])
    """

    format = _stored_as = "coo"


_CLASSES: dict[str, type[Sparse]] = {"csr": CSR, "csc": CSC, "coo": COO}


def from_scipy(matrix: Any) -> Sparse:
    """A view of a SciPy matrix. Formats other than these three are converted to CSR."""
    return _CLASSES.get(matrix.format, CSR)(matrix)


@dataclass(frozen=True)
class Layout:
    """What is left of a matrix, among a kernel's arguments or results, without its arrays."""

    format: str
    shape: tuple[int, ...] | None  # None if traced, and then two more leaves
    is_matrix: bool
    is_checked: bool
    converted_from: str

    @staticmethod
    def split(value: Any) -> tuple["Layout", list[Any]]:
        matrix = value if isinstance(value, Sparse) else from_scipy(value)
        is_static = all(isinstance(size, int) for size in matrix.shape)
        shape, sizes = (matrix.shape, ()) if is_static else (None, matrix.shape)
        is_checked = matrix._pattern is not None
        layout = Layout(matrix.format, shape, matrix._is_matrix, is_checked, matrix._converted_from)
        return layout, [*matrix._arrays(), *sizes]

    @property
    def names(self) -> list[str]:
        """The attribute that each leaf is."""
        indices = sparse_routines.INDEX_NAMES[_CLASSES[self.format]._stored_as]
        return ["data", *indices, *(() if self.shape else ("shape[0]", "shape[1]"))]

    def joined(self, leaves: Sequence[Any]) -> Any:
        """The matrix again. A kernel's result is SciPy's own if its arrays are NumPy's."""
        matrix = object.__new__(_CLASSES[self.format])
        matrix._data, *matrix._indices = leaves[:3]
        matrix.shape, matrix._is_matrix = self.shape or tuple(leaves[3:]), self.is_matrix
        matrix._converted_from = self.converted_from
        if any(isinstance(leaf, Value) for leaf in leaves):
            matrix._trace(trace.current().bounds_check and not self.is_checked)
        elif self.is_checked and all(isinstance(leaf, np.ndarray) for leaf in leaves[:3]):
            return matrix._scipy()
        _introduce_to_jax()
        return matrix


def _introduce_to_jax() -> None:
    if "jax" in sys.modules:
        _register_pytrees()


@functools.cache
def _register_pytrees() -> None:
    """Lets a matrix be an argument or a result of `jax.jit`, `jax.grad` and the like."""
    for class_ in _CLASSES.values():
        sys.modules["jax"].tree_util.register_pytree_node(
            class_, lambda matrix: Layout.split(matrix)[::-1], Layout.joined
        )
