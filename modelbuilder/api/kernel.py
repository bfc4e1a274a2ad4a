"""The `@mb.kernel` decorator: trace, specialise, cache, call."""

import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from ..backends import protocol
from ..backends.llvm.target import Schedule
from ..dsl.core.functions import Spec
from ..errors import TraceError
from ..ir import trace
from . import autotune, boundary, trees
from .compiled import Compiled, is_flat
from .interop import frameworks
from .program import Alias, Program, call_traced, trace_function
from .variant import Variant, no_shortcut

Kinds = tuple[Hashable, ...]

_WARN_AFTER = 16  # compilations
_MOST_VARIANTS = 128  # past this, the one that was looked up longest ago is dropped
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
        self._variants: dict[Hashable, list[Variant]] = {}
        self._ages: dict[Variant, Hashable] = {}  # each one's key, the oldest first
        self._recent: dict[trees.Structure, list[Variant]] = {}
        self._shortcuts: dict[trees.Structure, Callable[..., Any]] = {}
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
        structure = trees.flatten((args, kwargs), leaves)
        if trace.is_tracing():
            return call_traced(self._function, structure, leaves)
        shortcut: Callable[..., Any] = self._shortcuts.get(structure, no_shortcut)
        if (result := shortcut(*leaves)) is not NotImplemented:
            return result
        framework = frameworks.among(leaves)
        stand_ins, kinds = frameworks.describe(framework, structure, leaves)
        variant = self._select(structure, stand_ins, kinds)
        if framework:
            return variant.program.assemble(framework.run(variant, leaves, stand_ins))
        self._promote(structure, variant)
        return variant.program.assemble(variant.run(leaves))

    def _select(self, structure: trees.Structure, leaves: Sequence[Any], kinds: Kinds) -> Variant:
        """The variant that serves a call, which is traced if it is new."""
        if any(isinstance(leaf, Spec) for leaf in leaves):
            raise TraceError("an mb.spec has no data to run on", fix="Pass it to .compile instead.")
        variant = self._variant(structure, leaves, kinds)
        if (aliased := _with_aliases(variant, leaves, kinds)) != kinds:
            variant = self._variant(structure, leaves, aliased)
        return variant

    def _variant(self, structure: trees.Structure, leaves: Sequence[Any], kinds: Kinds) -> Variant:
        # A trace can ask a Python number for its value, but not a JAX tracer that stands for one.
        key = structure, kinds, tuple(isinstance(leaf, int | float | complex) for leaf in leaves)
        with self._lock:
            variants = self._variants.setdefault(key, [])
            variant = next((c for c in variants if c.program.accepts(leaves)), None)
            if variant is None:
                variant = Variant(*self._traced(structure, leaves, kinds, {}))
                variants.append(variant)
                self._count += 1
                if self._count == _WARN_AFTER:
                    warnings.warn(
                        f"'{variant.program.name}' has been compiled {_WARN_AFTER} times, once "
                        "for each shape or constant. Use .compile(mb.spec(...)) to leave sizes "
                        "dynamic.",
                        stacklevel=4,
                    )
            self._ages[variant] = self._ages.pop(variant, key)
            if len(self._ages) > _MOST_VARIANTS:
                self._drop(next(iter(self._ages)))
            return variant

    def _drop(self, variant: Variant) -> None:
        """Forgets `variant`. Its code is unloaded once no call is running it."""
        key = self._ages.pop(variant)
        self._variants[key].remove(variant)
        if not self._variants[key]:
            del self._variants[key]
        self._recent, self._shortcuts, self._flat = {}, {}, no_shortcut

    def _promote(self, structure: trees.Structure, variant: Variant) -> None:
        """Puts `variant` among the variants that a call tries without any lookup."""
        with self._lock:
            recent = self._recent.setdefault(structure, [])
            if variant not in recent:
                chain = self._shortcuts.get(structure, no_shortcut)
                if len(recent) == _SHORTCUTS:
                    recent[:], chain = [], no_shortcut
                self._shortcuts[structure] = variant.shortcut(chain)
                recent.append(variant)
            if is_flat(structure):
                self._flat = self._shortcuts[structure]

    def _traced(
        self,
        structure: trees.Structure,
        leaves: Sequence[Any],
        kinds: Kinds,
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

    def _prepared(
        self, args: Any, options: dict[str, Any], static: bool = False
    ) -> tuple[Program, str, dict[str, Any]]:
        """`_traced`, where keywords that name the function's parameters are its arguments.

        `static` fixes even the number of entries in a sparse matrix, as some back ends' IR must.
        """
        code = getattr(self._function, "__code__", None)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        kwargs = {name: options.pop(name) for name in list(options) if name in names}
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), leaves)
        described = frameworks.describe(frameworks.among(leaves), structure, leaves, static)
        return self._traced(structure, *described, options)

    def compile(self, *args: Any, **options: Any) -> Compiled:
        """Compiles for arguments like these, each an example or an `mb.spec`.

        >>> double = mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))
        >>> double(np.ones(3, np.float32))
        array([2., 2., 2.], dtype=float32)
        """
        return Compiled(Variant(*self._prepared(args, options)))

    def autotune(
        self, *args: Any, budget: float = 10.0, progress: bool = True, **kwargs: Any
    ) -> Schedule:
        """Times schedules on a call like this for about `budget` seconds, and returns the best.

        Later calls with this signature use it, in other processes too. A schedule whose result
        differs by more than rounding is passed over, and the arguments are left as they were.

        >>> double = mb.kernel(lambda x: 2 * x)
        >>> isinstance(double.autotune(np.ones(1000), budget=0.2, progress=False), mb.Schedule)
        True
        """
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), leaves)
        framework = frameworks.among(leaves)
        variant = self._select(structure, *frameworks.describe(framework, structure, leaves))
        variant.require_cpu("tuned")
        program, options = variant.program, variant.given_options
        arguments = variant.arguments(leaves)
        arguments = framework.on_host(arguments) if framework else arguments
        winner = autotune.search(
            program.module, variant.signature, options, arguments, budget, progress
        )
        with self._lock:
            if key := self._ages.get(variant):
                self._drop(variant)
                retuned = Variant(program, "cpu", options)
                self._variants.setdefault(key, []).append(retuned)
                self._ages[retuned] = key
        return winner

    def mlir(self, *args: Any, **options: Any) -> str:
        """The traced module, as text."""
        return str(self._prepared(args, options)[0].module)

    def lower(self, *args: Any, **options: Any) -> str:
        """The back end's own IR, as text. The CPU takes `stage="loops"`, `"llvm"` or `"asm"`."""
        program, backend, options = self._prepared(args, options, static=True)
        options = autotune.tuned(program.module, options) if backend == "cpu" else options
        return protocol.lower(backend, program.module, options)


def _with_aliases(variant: Variant, leaves: Sequence[Any], kinds: Kinds) -> Kinds:
    """`kinds`, with arguments that are the same written array marked, so that they trace as one."""
    pairs = list(zip(variant.program.passed, variant.signature.parameters, strict=True))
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
