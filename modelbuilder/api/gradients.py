"""`mb.grad`, and the ways to change what it finds."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dsl.core import marks, operands
from ..dsl.core.marks import Held, Mark
from ..dsl.core.values import Array, Scalar, Value, describe
from ..dsl.derivatives.sweep import Recording
from ..dsl.flow import successors
from ..dsl.flow.lists import TracedList
from ..dsl.flow.tables import TracedTable
from ..errors import ShapeError, TraceError, Where, user_line
from ..ir import dtypes, trace
from .eager import anywhere
from .interop import frameworks
from .kernel import Kernel, kernel
from .structures import trees

Function = Callable[..., Any]


def _as_kernel(function: Function) -> Kernel:
    return function if isinstance(function, Kernel) else kernel(function)


def _around(inner: Kernel, wrapper: Function) -> Kernel:
    """`wrapper` as a kernel with the name, the parameters and the back end of `inner`."""
    return kernel(anywhere(functools.update_wrapper(wrapper, inner, updated=())), **inner._options)


def _traced(leaf: Any) -> Any:
    """A constant array or float as a traced one. Any other leaf stays as it is."""
    if isinstance(leaf, np.ndarray):
        return operands.as_array(leaf)
    if isinstance(leaf, float | complex | np.generic) and np.result_type(leaf).kind in "fcV":
        return Scalar(operands.to_reg(leaf, np.result_type(leaf)), operands.is_weak(leaf))
    return leaf


def _flattened(tree: Any, leaves: list[Any]) -> trees.Structure:
    structure = trees.flatten(tree, leaves)
    if successors.holds_a_key(tree) or any(isinstance(x, TracedList | TracedTable) for x in leaves):
        raise successors.refusal("a gradient")
    return structure


class _Floats:
    """The float and complex `leaves` of a tree, by their places among all that were `given`."""

    def __init__(self, tree: Any) -> None:
        self.given: list[Any] = []
        self.structure = _flattened(tree, self.given)
        every = dict(enumerate(map(_traced, self.given)))
        self.leaves = {i: x for i, x in every.items() if marks.is_inexact(x)}

    def replaced(self, new: Sequence[Any]) -> Any:
        every = dict(enumerate(self.given)) | dict(zip(self.leaves, new, strict=True))
        return trees.unflatten(self.structure, iter(every.values()))


def _variables(args: Sequence[Any], numbers: Sequence[int]) -> _Floats:
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise TraceError(f"argnums has {list(numbers)}, but {len(args)} arguments are positional")
    if len({number % len(args) for number in numbers}) != len(numbers):
        raise TraceError(f"an argument is repeated in argnums={tuple(numbers)}")
    variables = _Floats(tuple(args[number] for number in numbers))
    paths = trees.paths(variables.structure, "")
    for i, (leaf, path) in enumerate(zip(variables.given, paths, strict=True)):
        is_number = isinstance(leaf, Value | int | np.ndarray | np.generic)
        if is_number and i not in variables.leaves and "." not in path:  # not an attribute
            fix = "Convert it to a float, or leave its argument out of argnums."
            raise TraceError(f"there is no gradient with respect to {describe(leaf)}", fix=fix)
    return variables


def _loss_of(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TraceError(f"with has_aux, the function must return a pair, not {describe(result)}")
    loss = _traced(result[0] if has_aux else result)
    if not marks.is_inexact(loss) or loss.ndim or dtypes.kind(loss.dtype) != "f":
        fix = "Reduce it, as with .sum(). To return more, pass has_aux=True."
        raise TraceError(f"a gradient is of one real float, not of {describe(loss)}", fix=fix)
    return loss


def _differentiated(
    function: Function, argnums: int | Sequence[int], has_aux: bool, with_value: bool
) -> Kernel:
    inner = _as_kernel(function)
    is_one = not isinstance(argnums, Sequence)
    try:
        numbers = [operator.index(x) for x in np.atleast_1d(argnums)]
    except TypeError:
        raise TraceError(f"argnums must be an integer or several, not {argnums!r}") from None

    def differentiate(*args: Any, **kwargs: Any) -> Any:
        variables, arguments = _variables(args, numbers), list(args)
        recording = Recording(list(variables.leaves.values()))
        for number, argument in zip(numbers, variables.replaced(recording.inputs), strict=True):
            arguments[number] = argument
        loss = _loss_of(result := inner(*arguments, **kwargs), has_aux)
        gradients = variables.replaced(recording.gradients(loss, 1))
        gradients = gradients[0] if is_one else gradients
        if with_value:
            return (tuple(result) if has_aux else result), gradients
        return (gradients, result[1]) if has_aux else gradients

    return _around(inner, differentiate)


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Kernel:
    """A kernel for the gradient of `function`, which returns one float, by the arguments named.

    Each gradient has the structure of its argument. With `has_aux`, `function` returns
    `(value, aux)` and the kernel returns `(gradient, aux)`.

    >>> mb.grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
    array([ 3., 12.])
    """
    return _differentiated(function, argnums, has_aux, with_value=False)


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Kernel:
    """Like `mb.grad`, but the kernel returns `(result, gradient)`.

    >>> mb.value_and_grad(lambda x, y: x * y, (0, 1))(2.0, 3.0)
    (6.0, (3.0, 2.0))
    """
    return _differentiated(function, argnums, has_aux, with_value=True)


def _sealed(result: Any, mark: Mark) -> Any:
    """`result` with new floats, which become the outputs of `mark`."""
    floats = _Floats(result)
    outputs = list(map(marks.distinct, floats.leaves.values()))
    trace.current().marks.append(mark._replace(outputs=list(map(Held.of, outputs))))
    return floats.replaced(outputs)


def stop_gradient(x: Any) -> Any:
    """A copy of `x`, which may be a container, through which no gradient flows.

    >>> mb.grad(lambda x: x * mb.stop_gradient(x))(3.0)
    3.0
    """
    if trace.is_tracing():
        return _sealed(x, Mark(None, [], []))
    trees.flatten(x, leaves := list[Any]())
    return _stopped(x) if frameworks.among(leaves) else x


_stopped = kernel(stop_gradient)  # for a library that has gradients of its own


def with_backward(backward: Function) -> Callable[[Function], Kernel]:
    """Makes a function a kernel with the rule `backward(gradient, result, *args, **kwargs)`.

    `gradient` is that of the result. The rule returns a tuple, with the gradient of each positional
    argument, or None for zeros.

    >>> @mb.with_backward(lambda gradient, result, x: (gradient,))
    ... def straight_through(x):
    ...     return np.round(x)
    >>> mb.grad(lambda x: straight_through(x).sum())(np.array([0.3]))
    array([1.])
    """
    rule, where = kernel(backward), user_line()

    def decorate(function: Function) -> Kernel:
        inner = _as_kernel(function)
        return _around(
            inner, lambda *args, **kwargs: _call_with_rule(inner, rule, where, args, kwargs)
        )

    return decorate


def _call_with_rule(function: Kernel, rule: Kernel, where: Where, *arguments: Any) -> Any:
    given: list[Any] = []
    structure = _flattened(arguments, given)
    # New values, so that what the function takes from its closure can be told from these.
    given = [marks.distinct(x) if marks.is_inexact(x) else x for x in given]
    inputs = {i: Held.of(x) for i, x in enumerate(given) if isinstance(x, Value)}
    writes = {i: x._cell.writes for i, x in enumerate(given) if isinstance(x, Array)}
    args, kwargs = trees.unflatten(structure, iter(given))
    results = _Floats(result := function(*args, **kwargs))
    if any(given[i]._cell.writes != count for i, count in writes.items()):
        message = "a function with its own backward rule cannot write to its arguments"
        raise TraceError(message, fix="Return a changed copy.")
    # Its other results, such as indices, reach the rule as further inputs.
    others = [
        i for i, x in enumerate(results.given) if isinstance(x, Value) and i not in results.leaves
    ]
    held = [*inputs.values(), *(Held.of(results.given[i]) for i in others)]

    def backward(gradients: list[Any], outputs: list[Any], values: list[Any]) -> list[Any]:
        leaves = dict(enumerate(given)) | dict(zip(inputs, values, strict=False))
        args, kwargs = trees.unflatten(structure, iter(leaves.values()))
        for i, value in zip(others, values[len(inputs) :], strict=True):
            results.given[i] = value
        found = rule(results.replaced(gradients), results.replaced(outputs), *args, **kwargs)
        by_leaf = dict(enumerate(_leaves_like(args, found, where)))
        return [*map(by_leaf.get, inputs), *[None] * len(others)]

    return _sealed(result, Mark(backward, held, [], where))


def _leaves_like(args: Sequence[Any], gradients: Any, where: Where) -> list[Any]:
    """What a user's rule returned, checked, as a gradient or None for each leaf of `args`."""
    if not isinstance(gradients, tuple) or len(gradients) != len(args):
        message = f"a backward rule must return a tuple of {len(args)}, one for each argument"
        raise TraceError(message, where=where)
    found: list[Any] = []
    for number, pair in enumerate(zip(args, gradients, strict=True)):
        argument, gradient = map(_Floats, pair)
        if pair[1] is not None and argument.structure != gradient.structure:
            raise TraceError(f"gradient {number} is not arranged like its argument", where=where)
        for i, leaf in enumerate(argument.given):
            found.append(x := None if pair[1] is None else gradient.given[i])
            sizes = [getattr(y, "_shape", getattr(y, "shape", ())) for y in (leaf, x)]
            is_static = all(isinstance(size, int) for shape in sizes for size in shape)
            if x is not None and is_static and sizes[0] != sizes[1]:
                message = f"a backward rule gave {describe(x)} as the gradient of {describe(leaf)}"
                raise ShapeError(message, where=where)
    return found
