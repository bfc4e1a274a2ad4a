"""The traced values that users handle. Their operators and methods lead to `dispatch`."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, mlir, structured, symbolic, trace
from ...ir.dtypes import I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.structured import Operand
from ...ir.symbolic import Index, Shape
from . import dispatch, hooks, text
from .cells import Cell
from .layouts import Layout
from .views import View

CARRIED = "carried"  # the name of the symbol for a Python int that comes through a slot
Method = Callable[..., Any]


def _unary(ufunc: np.ufunc) -> Method:
    return lambda self: hooks.operator(ufunc, self)


def _binary(ufunc: np.ufunc) -> tuple[Method, Method]:
    def forward(self: "Value", other: Any) -> Any:
        if isinstance(other, dispatch.Overriding):
            return NotImplemented
        return hooks.operator(ufunc, self, other)

    return forward, lambda self, other: hooks.operator(ufunc, other, self)


def _in_place(ufunc: np.ufunc) -> Method:
    return lambda self, other: hooks.in_place(ufunc, self, other)


def _method(function: Any) -> Method:
    def method(self: "Value", *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    return method


def _sequence_method(function: Any) -> Method:
    """A method such as `reshape`, which takes a tuple or its items."""

    def method(self: "Value", *items: Any, **kwargs: Any) -> Any:
        return dispatch.call(function, self, items[0] if len(items) == 1 else items, **kwargs)

    return method


def _assignable(view: Method) -> property:
    """An attribute that gives a view. Assigning to the attribute fills that view."""

    def assign(self: "Value", new: Any) -> None:
        if not isinstance(self, Array):
            raise TraceError(f"cannot assign to a part of {describe(self)}, which is immutable")
        view(self)[...] = new

    return property(view, assign)


class Value:
    """What scalars, vectors and arrays share: NumPy's operators, methods and protocols."""

    __array_priority__ = 100.0
    __hash__ = object.__hash__
    dtype: DType
    _shape: Shape
    _weak = False

    def __init__(self) -> None:
        self._region = trace.current().region

    @property
    def value(self) -> mlir.Value:
        """The MLIR value."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes: ints where static, and traced integers where dynamic."""
        return tuple(map(from_index, self._shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        hooks.set_shape(self, shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return from_index(symbolic.product(self._shape))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def _placeholder(self) -> str:
        return f"<{type(self).__name__} {describe(self)}>"

    def __repr__(self) -> str:
        return text.Text(self._placeholder)

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        if not trace.is_tracing():
            return self._placeholder
        if (known := self._known()) is not None:
            return format(known.item() if self._weak else known[()], spec)
        format(np.zeros([1] * self.ndim, dtypes.widened(self.dtype))[()], spec)  # which may raise
        frozen = self.copy() if isinstance(self, Array) else self
        return text.field(frozen, spec, self._placeholder)

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __matmul__, __rmatmul__ = _binary(np.matmul)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod)
    __pow__, __rpow__ = _binary(np.power)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lt__, __gt__ = _binary(np.less)[0], _binary(np.greater)[0]
    __le__, __ge__ = _binary(np.less_equal)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    max, min = _method(np.max), _method(np.min)
    sum, prod = _method(np.sum), _method(np.prod)
    mean, var, std = _method(np.mean), _method(np.var), _method(np.std)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    astype = _method(np.astype)
    clip, round = _method(np.clip), _method(np.round)
    dot, trace, diagonal = _method(np.dot), _method(np.trace), _method(np.diagonal)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat = _method(np.take), _method(np.repeat)
    put, choose = _method(np.put), _method(np.choose)
    argsort, nonzero = _method(np.argsort), _method(np.nonzero)
    argpartition, searchsorted = _method(np.argpartition), _method(np.searchsorted)
    reshape, transpose = _sequence_method(np.reshape), _sequence_method(np.transpose)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))  # noqa: N815
    real, imag = _assignable(_method(np.real)), _assignable(_method(np.imag))
    flat = _assignable(hooks.flat)

    def compress(self, condition: Any, axis: Any = None) -> Any:
        return dispatch.call(np.compress, condition, self, axis)

    def conjugate(self) -> Any:
        """Unlike `np.conjugate`, this makes no copy of a real array."""
        return hooks.operator(np.conjugate, self) if self.dtype.kind == "c" else self

    conj = conjugate

    def copy(self, order: str = "C") -> Any:
        return dispatch.call(np.copy, self, order)

    def __copy__(self, memo: Any = None) -> Any:
        return self if self._weak else self.copy("K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order).copy()

    def view(self, dtype: Any = None) -> Any:
        """The same bits as another dtype."""
        return hooks.view(self, dtype)

    def tolist(self) -> Any:
        return [x.tolist() for x in self] if isinstance(self, _Sized) and self.ndim else self.item()

    def item(self, *index: Any) -> Any:
        """An element, or the only one, as a Python number: weak in promotion."""
        index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if not index:
            return hooks.item(self)
        return hooks.item(self.flat[index[0]] if len(index) == 1 else self[index])  # type: ignore[index]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if (other := dispatch.overrider([*args, *kwargs.get("out", ())])) is not None:
            return other._override(
                ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs
            )
        return hooks.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not trace.is_tracing():
            trace.require_visible(self._region)
        if function in dispatch.IMPLEMENTATIONS:
            return dispatch.call(function, *args, **kwargs)
        return hooks.fold(function, dispatch.display_name(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced {type(self).__name__} has no attribute '{name}'")
        raise UnsupportedAttributeError(f"ndarray.{name} is not supported in a kernel")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "strides") or (name == "dtype" and name in vars(self)):
            fix = "Make a new array with .view, .astype or a slice."
            raise UnsupportedAttributeError(f"a kernel cannot assign to .{name}", fix=fix)
        object.__setattr__(self, name, value)

    def _known(self) -> Any:
        """The value as a NumPy array, or None if it depends on the kernel's data."""
        known = trace.current().evaluate(self.value)
        return None if known is None else np.asarray(known).view(self.dtype)

    def _demand(self, what: str, fix: str) -> Any:
        if (known := self._known()) is None:
            message = f"{what} needs the value of {describe(self)}, which is not known yet"
            raise TraceError(message, fix=fix)
        return known

    def __bool__(self) -> bool:
        fix = (
            "Libraries and generators are not compiled. Move the test into a plain function, or "
            "write it with `&`, `|`, `~`, and np.where or mb.if_."
        )
        return bool(self._demand("bool(), `if`, `and`, `or` or a chained comparison", fix))

    def __index__(self) -> int:
        fix = "Index an array (mb.asarray makes one), or loop in a function that has source."
        return operator.index(self._demand("Using it as Python's own int", fix)[()])

    def __int__(self) -> int:
        return int(self._demand("int()", "Use .astype(int)."))

    def __float__(self) -> float:
        fix = "Use np.* instead of math.*, .astype(float), and mb.zeros or mb.asarray for arrays."
        return float(self._demand("float()", fix))

    def __complex__(self) -> complex:
        return complex(self._demand("complex()", "Use .astype(complex)."))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        fix = "Make the array that meets it with mb.asarray, mb.zeros and the like."
        array = np.array(self._demand("NumPy itself", fix), dtype)
        array.flags.writeable = bool(copy)  # a write would not reach the traced array
        return array


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class Scalar(Value):
    """One traced number. A weak one stands for a Python number, and promotes as that does."""

    _shape = ()

    def __init__(self, content: Reg | symbolic.Poly, weak: bool = False) -> None:
        super().__init__()
        if isinstance(content, Reg) and weak and content.kind == "i":
            content = symbolic.from_reg(content)
        self._content = content
        self._weak = weak or isinstance(content, symbolic.Poly)
        self.dtype = content.dtype if isinstance(content, Reg) else I64
        self._form: Index | None = content if isinstance(content, symbolic.Poly) else None

    @property
    def _reg(self) -> Reg:
        trace.require_visible(self._region)
        return self._content if isinstance(self._content, Reg) else symbolic.to_reg(self._content)

    @property
    def value(self) -> mlir.Value:
        return self._reg.value

    def __getitem__(self, key: Any) -> Any:
        return dispatch.call(operator.getitem, self, key)

    __iter__ = None  # or Python would iterate through __getitem__

    def _number(self, what: str, fix: str = "Use NumPy's functions instead.") -> Any:
        known = self._demand(what, fix)
        return known.item() if self._weak else known[()]

    def __hash__(self) -> int:
        return hash(self._number("A dict or a set", "Index an array instead."))

    def __repr__(self) -> str:
        is_known = trace.is_tracing() and self._known() is not None
        return repr(self._number("repr()")) if is_known else format(self)

    def __round__(self, digits: Any = None) -> Any:
        if digits is None or self._weak:
            return round(self._number("round()"), digits)
        return self.round(digits)

    def __floor__(self) -> int:
        return math.floor(self._number("math.floor"))

    def __ceil__(self) -> int:
        return math.ceil(self._number("math.ceil"))

    def __trunc__(self) -> int:
        return math.trunc(self._number("math.trunc"))

    def __getattr__(self, name: str) -> Any:
        if name in ("bit_length", "bit_count", "is_integer"):
            return getattr(self._number(f".{name}()"), name)
        return super().__getattr__(name)


class _Sized(Value):
    def __len__(self) -> int:
        if not self._shape:
            raise TraceError("len() of an array with no axes")
        if not isinstance(self._shape[0], int):
            fix = "Use x.shape[0], and loop with mb.range."
            raise TraceError(f"len() of {describe(self)} is not known yet", fix=fix)
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return dispatch.call(operator.getitem, self, key)


class Vector(_Sized):
    """An immutable value of static shape, meant for registers."""

    def __init__(self, reg: Reg) -> None:
        super().__init__()
        self._content, self.dtype, self._shape = reg, reg.dtype, reg.shape

    @property
    def _reg(self) -> Reg:
        trace.require_visible(self._region)
        return self._content

    @property
    def value(self) -> mlir.Value:
        return self._reg.value

    def __getitem__(self, key: Any) -> Any:
        return hooks.vector_index(self, key)


class Array(_Sized):
    """A mutable array with NumPy's meaning: a view of a cell."""

    _may_be_another = False  # paths have met, so `is` cannot be answered

    def __init__(self, cell: Cell, view: View | None = None, writeable: bool = True) -> None:
        super().__init__()
        self._cell, self._view = cell, view or View.whole(cell.shape)
        self._writeable = writeable
        self.dtype, self._shape = cell.dtype, self._view.shape

    def _viewed(self, view: View, writeable: bool = True) -> "Array":
        trace.require_visible(self._region)
        return type(self)(self._cell, view, writeable and self._writeable)

    def _sliced(self, axis: int, first: Index, size: Index) -> "Array":
        """A view that is known to fit, and so needs no clamping."""
        return self._viewed(self._view.sliced(axis, first, size))

    @property
    def _layout(self) -> Layout:
        """The layout that NumPy gives to an array computed from this one."""
        row_major, assumes = self._cell.layout
        if sum(size != 1 for size in self._shape) < 2:
            return Layout()
        if sum(size != 1 for size in self._cell.shape) < 2:
            row_major, assumes = Layout()
        return Layout(row_major and not self._view.is_transposed, assumes)

    def _laid_out_like(self, *sources: "Array") -> Any:
        layouts = [source._layout for source in sources]
        assumes = frozenset[int]().union(*(layout.assumes for layout in layouts))
        self._cell.layout = Layout(all(layout.row_major for layout in layouts), assumes)
        return self

    def _imitating(self, source: "Array", read_only: str = "") -> Any:
        """Marks this copy as standing for what NumPy may give as a view of `source`."""
        source._cell.alias_of(source._view).link(self._cell.alias, None)
        self._cell.read_only, self._cell.layout = read_only, Layout(row_major=False)
        self._writeable = source._writeable
        return self

    def _operand(self) -> Operand:
        """The elements now, as an operand whose loops are this array's axes."""
        trace.require_visible(self._region)
        return self._cell.read(self._view)

    def _tensor(self) -> mlir.Value:
        """The elements now, as a tensor of this array's shape."""
        return structured.arranged(self._operand(), self._shape)

    def _target(self) -> Cell:
        """The cell, for writing."""
        trace.require_visible(self._region)
        if not self._writeable:
            raise ShapeError("assignment destination is read-only", fix="Call .copy() on it first.")
        return self._cell

    def _known(self) -> Any:
        return None if self._cell.in_buffer else super()._known()

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch.call(operator.setitem, self, key, value)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, operator.index(axis), *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __imatmul__ = _in_place(np.multiply), _in_place(np.matmul)
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__ = _in_place(np.remainder), _in_place(np.power)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)


class Tensor(Array):
    """An array held as an MLIR tensor: kernels' arguments, and the results of operations."""

    @staticmethod
    def _of(value: mlir.Value, shape: Shape, dtype: DType) -> "Tensor":
        return Tensor(Cell(value, shape, dtype))

    @property
    def value(self) -> mlir.Value:
        return self._tensor()


class MemRef(Array):
    """An array held in memory: a memref argument, or one from `ModelBuilder.alloc`."""

    @property
    def value(self) -> mlir.Value:
        trace.require_visible(self._region)
        view = self._view
        if [axis.along for axis in view.axes] != list(range(len(view.frame))) or view.flipped:
            raise UnsupportedError("only a memref, or a forward slice of all its axes, works here")
        return self._cell.part(view)


def from_index(index: Index) -> Any:
    """A size or position as users see it: an int, or a traced one."""
    index = index if isinstance(index, int) else symbolic.pinned(index)
    return index if isinstance(index, int) else Scalar(index)


def as_index(value: Any, what: str = "an index") -> Index:
    """An integer, traced or not, for symbolic arithmetic."""
    if isinstance(value, Array) and not value.ndim:
        value = value[()]
    if isinstance(value, Scalar) and dtypes.is_integer(value.dtype):
        trace.require_visible(value._region)
        content = value._content
        if not isinstance(content, Reg):
            return content
        # A huge unsigned index must not turn into one that counts from the end.
        return symbolic.from_reg(
            content.minimum(2**63 - 1) if value.dtype == dtypes.U64 else content
        )
    if isinstance(value, Value) or not hasattr(value, "__index__"):
        raise TraceError(f"{what} must be an integer, not {describe(value)}")
    return operator.index(value)


def as_size(value: Any, what: str = "a size") -> Index:
    """`as_index`, but static wherever specialising the kernel can make it so."""
    index = as_index(value, what)
    known = None if isinstance(index, int) else value._known()
    return index if known is None else int(known)


def as_extent(value: Any, what: str = "a size") -> Index:
    """`as_size`, but a number argument stays a run-time value if the back end can take that."""
    index, state = as_index(value, what), trace.current()
    if isinstance(index, int) or not state.has_dynamic_sizes:
        return as_size(value, what)
    if (origin := state.origin(value.value)) == "constant":
        return as_size(value, what)
    state.has_guessed |= origin == "argument"
    return index


def form_of(value: Any) -> Index:
    """An integer scalar as a polynomial that ignores overflow: a guess, to be checked."""
    if not isinstance(value, Scalar):
        return operator.index(value)
    if value._form is None:
        value._form = symbolic.Symbol().poly
    return value._form


def from_reg(reg: Reg) -> Scalar | Vector:
    if reg.shape:
        return Vector(reg)
    return Scalar(reg, weak=isinstance(reg.value.type, ir.IndexType))


def describe(value: Any) -> str:
    """A value's type, for errors."""
    if isinstance(value, Value):
        return dtypes.describe(value.dtype, value._shape).removesuffix("[]")
    if isinstance(value, np.ndarray | np.generic):
        return dtypes.describe(value.dtype, value.shape).removesuffix("[]")
    return type(value).__name__
