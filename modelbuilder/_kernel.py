"""The `@mb.kernel` decorator: trace, specialise, cache, call."""

import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from . import _trees
from ._compiled import Compiled, is_flat, no_shortcut
from ._tracing import Alias, Program, call_traced, classify, trace_function
from .backends import boundary, protocol
from .dsl import trace
from .dsl.errors import TraceError
from .dsl.functions import Spec

_WARN_AFTER = 16  # compilations
_SHORTCUTS = 16  # signatures that are tried natively, one after another, before a lookup


class Kernel:
    """A Python function that is traced and compiled for the arguments it is called with."""

    def __init__(self, function: Callable[..., Any], backend: str, options: dict[str, Any]) -> None:
        if not callable(function):
            raise TraceError(
                f"mb.kernel needs a function, not {function!r}", fix="Pass options by keyword."
            )
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = (
            function._function if isinstance(function, Kernel) else function
        )
        self._options = {"backend": backend, **options}
        self._variants: dict[Hashable, list[Compiled]] = {}
        self._recent: dict[_trees.Structure, list[Compiled]] = {}
        self._shortcuts: dict[_trees.Structure, Callable[..., Any]] = {}
        self._flat: Callable[..., Any] = no_shortcut
        self._lock = threading.RLock()
        self._count = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__dict__["__qualname__"])  # by reference, like a function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._flat(*args)) is not NotImplemented:
            return result
        leaves: list[Any] = []
        structure = _trees.flatten((args, kwargs), leaves)
        if trace.is_tracing():
            return call_traced(self._function, structure, leaves)
        if (result := self._shortcuts.get(structure, no_shortcut)(*leaves)) is not NotImplemented:
            return result
        if any(isinstance(leaf, Spec) for leaf in leaves):
            raise TraceError("an mb.spec has no data to run on", fix="Pass it to .compile instead.")
        kinds = tuple(map(classify, leaves))
        compiled = self._variant(structure, leaves, kinds)
        if (aliased := _with_aliases(compiled, leaves, kinds)) != kinds:
            compiled = self._variant(structure, leaves, aliased)
        return compiled._call_checked(leaves)

    def _variant(
        self, structure: _trees.Structure, leaves: Sequence[Any], kinds: tuple[Hashable, ...]
    ) -> Compiled:
        with self._lock:
            variants = self._variants.setdefault((structure, kinds), [])
            compiled = next((c for c in variants if c._program.accepts(leaves)), None)
            if compiled is None:
                compiled = Compiled(*self._traced(structure, leaves, kinds, {}))
                variants.append(compiled)
                self._count += 1
                if self._count == _WARN_AFTER:
                    message = (
                        f"'{compiled._program.name}' has been compiled {_WARN_AFTER} times, once for each shape "
                        "or constant. Use .compile(mb.spec(...)) to leave sizes dynamic."
                    )
                    warnings.warn(message, stacklevel=3)
            self._promote(structure, compiled)
            return compiled

    def _promote(self, structure: _trees.Structure, compiled: Compiled) -> None:
        """Puts `compiled` among the variants that a call tries without any lookup."""
        recent = self._recent.setdefault(structure, [])
        if compiled not in recent:
            recent.append(compiled)
            chain = self._shortcuts.get(structure, no_shortcut)
            if len(recent) > _SHORTCUTS:
                recent[:], chain = [compiled], no_shortcut
            self._shortcuts[structure] = compiled._shortcut(chain)
        if is_flat(structure):
            self._flat = self._shortcuts[structure]

    def _traced(
        self,
        structure: _trees.Structure,
        leaves: Sequence[Any],
        kinds: tuple[Hashable, ...],
        given: dict[str, Any],
    ) -> tuple[Program, str, dict[str, Any]]:
        """The program, the back end, and the options that are left for it."""
        # The decorator's options are meant for the decorator's back end.
        changes_backend = given.get("backend", self._options["backend"]) != self._options["backend"]
        inherited = {
            k: v
            for k, v in self._options.items()
            if k in ("bounds_check", "symbols") or not changes_backend
        }
        options = inherited | given
        backend, bounds_check = options.pop("backend"), options.pop("bounds_check", True)
        protocol.find(backend)
        return (
            trace_function(self._function, structure, leaves, kinds, bounds_check),
            backend,
            options,
        )

    def _prepared(self, args: Any, options: dict[str, Any]) -> tuple[Program, str, dict[str, Any]]:
        """`_traced`, where keywords that name the function's parameters are its arguments."""
        code = getattr(self._function, "__code__", None)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        kwargs = {name: options.pop(name) for name in list(options) if name in names}
        leaves: list[Any] = []
        structure = _trees.flatten((args, kwargs), leaves)
        return self._traced(structure, leaves, tuple(map(classify, leaves)), options)

    def compile(self, *args: Any, **options: Any) -> Compiled:
        """Compiles for arguments like these, each an example or an `mb.spec`.

        >>> double = mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))
        >>> double(np.ones(3, np.float32))
        array([2., 2., 2.], dtype=float32)
        """
        return Compiled(*self._prepared(args, options))

    def mlir(self, *args: Any, **options: Any) -> str:
        """The traced module, as text."""
        return str(self._prepared(args, options)[0].module)

    def lower(self, *args: Any, **options: Any) -> str:
        """The back end's own IR, as text. The CPU takes `stage="loops"`, `"llvm"` or `"asm"`."""
        program, backend, options = self._prepared(args, options)
        return protocol.lower(backend, program.module, options)


def _with_aliases(
    compiled: Compiled, leaves: Sequence[Any], kinds: tuple[Hashable, ...]
) -> tuple[Hashable, ...]:
    """`kinds`, with arguments that are the same written array marked, so that they trace as one."""
    pairs = list(zip(compiled._passed, compiled._signature.parameters, strict=True))
    if not any(parameter.written for _, parameter in pairs):
        return kinds
    groups: dict[Hashable, list[int]] = {}
    for leaf, _ in pairs:
        if (array := boundary.view_of(leaves[leaf])) is not None and array.size:
            groups.setdefault(
                (array.ctypes.data, array.strides, array.dtype, array.shape), []
            ).append(leaf)
    written = {leaf for leaf, parameter in pairs if parameter.written}
    aliases = {
        leaf: Alias(group[0])
        for group in groups.values()
        if written & {*group}
        for leaf in group[1:]
    }
    return tuple(aliases.get(leaf, kind) for leaf, kind in enumerate(kinds))


@overload
def kernel(function: Callable[..., Any], /, *, backend: str = "cpu", **options: Any) -> Kernel: ...
@overload
def kernel(*, backend: str = "cpu", **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = None, /, *, backend: str = "cpu", **options: Any) -> Any:
    """Compiles a NumPy function, once for each signature that it is called with.

    `bounds_check=False` removes the index checks that cannot be proved. Other options go to the
    back end.

    >>> @mb.kernel
    ... def layer(x, w, bias):
    ...     return np.tanh(x @ w + bias)
    >>> layer(np.zeros((1, 3)), np.ones((3, 2)), np.zeros(2))
    array([[0., 0.]])
    """
    if function is None:
        return lambda function: Kernel(function, backend, options)
    return Kernel(function, backend, options)
