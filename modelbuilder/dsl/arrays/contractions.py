"""Sums of products: matmul, dot, einsum and their relatives."""

import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...errors import ShapeError, UnsupportedError
from ...ir import dtypes, routines, structured
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..core import broadcasting, hooks, operands
from ..core.dispatch import implements
from ..core.layouts import Layout
from ..core.operands import as_array, as_axes, scalar_if_no_axes
from ..core.values import Array, Tensor, Vector, describe
from . import shapes

Labels = Sequence[Hashable]  # one for each axis; equal labels are one loop


def _contract(
    terms: Sequence[tuple[Array, Labels]], output: Labels, dtype: DType, is_exact: bool = False
) -> Tensor:
    """Sums the product of one or two arrays over the labels that `output` lacks.

    Sizes of 1 broadcast, but if `is_exact` the summed ones are known to match. The result is in
    `dtype`, widened.
    """

    def problem() -> str:
        return "cannot multiply " + " by ".join(describe(array) for array, _ in terms)

    sizes: dict[Hashable, Index] = dict.fromkeys(output, 1)
    for array, labels in terms:
        for label, size in zip(labels, array._shape, strict=True):
            if label in output or not is_exact:
                sizes[label] = broadcasting.common_size(sizes.get(label, 1), size, problem)
            elif label not in sizes or isinstance(size, int):
                sizes[label] = size
    loops, work, inputs = list(sizes), dtypes.widened(dtype), []
    for array, labels in terms:
        own = {x: n for x, n in zip(labels, array._shape, strict=True) if x not in output}
        extents = tuple((sizes | own if is_exact else sizes).values())
        inputs.append(broadcasting.along(array, map(loops.index, labels), extents))

    def step(*elements: Reg) -> Reg:
        first, *others = (x.cast(dtype).cast(work) for x in elements[:-1])
        return elements[-1] + (first * others[0] if others else first)

    is_plain = [(x.dims, x.dtype) for x in inputs] == [((0, 2), work), ((2, 1), work)]
    is_matmul = is_plain and len(output) == 2 and work.kind == "f"
    name = "linalg.matmul" if is_matmul else "linalg.generic"
    kept, extents = range(len(output)), tuple(sizes.values())
    value = structured.accumulate(extents, inputs, kept, Reg.of(0, work), step, name)
    return Tensor._of(value, extents[: len(output)], work)


def _product(
    a: Array, a_labels: Labels, b: Array, b_labels: Labels, output: Labels, dtype: DType
) -> Any:
    """A product of two arrays, whose summed axes must match exactly."""
    for label, size in zip(a_labels, a._shape, strict=True):
        if label not in output:
            other = b._shape[b_labels.index(label)]
            problem = f"cannot multiply {describe(a)} by {describe(b)}"
            if b.ndim > 1 and size == b._shape[-1] != other and isinstance(size - other, int):
                fix = "Did you mean to transpose the second, as in x @ w.T?"
                raise ShapeError(f"{problem}: the inner sizes {size} and {other} differ", fix=fix)
            message = routines.literal(problem) + ": the inner sizes {} and {} differ"
            routines.require_equal(size, other, ShapeError, message)
    result = _contract([(a, a_labels), (b, b_labels)], output, dtype, is_exact=True)
    return scalar_if_no_axes(result.astype(dtype, copy=False))


@implements(np.matmul)
def _matmul(x1: Any, x2: Any, *, dtype: Any = None) -> Any:
    if isinstance(x1, Vector) and isinstance(x2, Vector):
        return hooks.vector_matmul(x1, x2)
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {describe(a)} by {describe(b)} with @", fix="Use *.")
    rows, columns = ["m"][: a.ndim - 1], ["n"][: b.ndim - 1]
    a_batch, b_batch = range(2 - a.ndim, 0), range(2 - b.ndim, 0)
    output = [*max(a_batch, b_batch, key=len), *rows, *columns]
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1] if dtype is None else dtype
    return _product(
        a, [*a_batch, *rows, "k"], b, [*b_batch, "k", *columns], output, dtypes.canonical(dtype)
    )


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    a_axes, b_axes = as_axes(a_axes, a.ndim), as_axes(b_axes, b.ndim)
    if len(a_axes) != len(b_axes):
        raise ShapeError("np.tensordot needs as many axes of one array as of the other")
    a_labels = list(range(a.ndim))
    b_labels = [a_axes[b_axes.index(i)] if i in b_axes else a.ndim + i for i in range(b.ndim)]
    output = [label for label in (*a_labels, *b_labels) if label not in a_axes]
    return _product(a, a_labels, b, b_labels, output, operands.result_type(a, b))


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if isinstance(a, Vector) and isinstance(b, Vector) and max(a.ndim, b.ndim) <= 2:
        return a @ b
    a, b = as_array(a), as_array(b)
    return _tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return _dot(as_array(a).conj().reshape(-1), as_array(b).reshape(-1))


@implements(np.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (shapes.moveaxis(as_array(x), axis, -1) for x in (x1, x2))
    return scalar_if_no_axes(_matmul(a.conj()[..., None, :], b[..., None])[..., 0, 0])


@implements(np.matvec)
def _matvec(x1: Any, x2: Any) -> Any:
    return _matmul(x1, as_array(x2)[..., None])[..., 0]


@implements(np.vecmat)
def _vecmat(x1: Any, x2: Any) -> Any:
    return _matmul(as_array(x1).conj()[..., None, :], x2)[..., 0, :]


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    a, b = (x if isinstance(x, Vector) else as_array(x) for x in (a, b))
    return a.reshape(-1, 1) * b.reshape(1, -1)


def _labels(text: str, rank: int) -> list[Hashable]:
    """Letters label themselves, and the axes of "..." count back from -1."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise ShapeError(f"the einsum subscripts '{text}' do not fit an array with {rank} axes")
    return [*before, *range(-hidden, 0), *after]


@implements(np.einsum)
def _einsum(
    subscripts: Any, *inputs: Any, dtype: Any = None, optimize: Any = False, out_dtype: Any = None
) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedError("np.einsum needs its subscripts as a string")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    arrays = [as_array(x) for x in inputs]
    if len(arrays) != len(left.split(",")):
        raise ShapeError(f"the einsum subscripts '{subscripts}' do not fit {len(arrays)} arrays")
    terms = [(a, _labels(text, a.ndim)) for a, text in zip(arrays, left.split(","), strict=True)]
    every = [label for _, labels in terms for label in labels]
    hidden = len({label for label in every if isinstance(label, int)})
    if not arrow:
        right = "..." + "".join(
            sorted(x for x in every if isinstance(x, str) and every.count(x) == 1)
        )
    output = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(output)) != len(output) or not set(output) <= set(every):
        raise ShapeError(
            f"the einsum output '{right}' repeats a letter, or has one that no input has"
        )
    given = arrays if out_dtype is None else [*arrays, out_dtype]
    dtype = operands.result_type(*given) if dtype is None else dtypes.canonical(dtype)
    terms = [_without_repeats(array.astype(dtype, copy=False), labels) for array, labels in terms]
    array, labels = terms[0]
    if len(terms) == 1 and len(labels) == len(output):  # NumPy gives a view
        return scalar_if_no_axes(array.transpose([labels.index(label) for label in output]))
    while len(terms) > 2:
        pair = _cheapest_pair(terms, output)
        chosen, terms = [terms[i] for i in pair], [t for i, t in enumerate(terms) if i not in pair]
        labels = _still_needed(chosen, terms, output)
        terms.append((_contract(chosen, labels, dtypes.widened(dtype)), labels))
    result = _contract(terms, output, dtypes.widened(dtype))
    result._cell.layout = Layout(row_major=result.ndim < 2)
    return scalar_if_no_axes(result.astype(dtype, copy=False))


def _without_repeats(array: Array, labels: list[Hashable]) -> tuple[Array, list[Hashable]]:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            message = f"the einsum letter '{label}' has the sizes {{}} and {{}}"
            routines.require_equal(array._shape[first], array._shape[second], ShapeError, message)
            rest = [x for i, x in enumerate(labels) if i not in (first, second)]
            return _without_repeats(array.diagonal(0, first, second), [*rest, label])
    return array, labels


Terms = Sequence[tuple[Array, list[Hashable]]]


def _still_needed(chosen: Terms, others: Terms, output: Labels) -> list[Hashable]:
    wanted = {*output, *(label for _, labels in others for label in labels)}
    return list(dict.fromkeys(x for _, labels in chosen for x in labels if x in wanted))


def _cheapest_pair(terms: Terms, output: Labels) -> tuple[int, int]:
    """The two terms whose product is smallest. Dynamic sizes count as 100."""
    sizes = {
        label: size if isinstance(size, int) else 100
        for array, labels in terms
        for label, size in zip(labels, array._shape, strict=True)
    }

    def cost(pair: tuple[int, int]) -> float:
        others = [term for i, term in enumerate(terms) if i not in pair]
        kept = _still_needed([terms[i] for i in pair], others, output)
        return float(np.prod([sizes[label] for label in kept], dtype=float))

    return min(((i, j) for j in range(len(terms)) for i in range(j)), key=cost)
