"""The `@mb.kernel` decorator: trace, specialise, cache, call."""

import contextlib
import functools
import linecache
import os
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, overload

from .. import system
from ..backends import protocol
from ..backends.llvm.target import Schedule
from ..dsl.core.functions import Spec
from ..errors import ModelBuilderError, TraceError, user_line
from ..ir import trace
from . import autotune, boundary, compiled, unrolling
from .compiled import Compiled
from .interop import array_likes, frameworks
from .program import Alias, Program, call_traced, trace_function
from .structures import attributes, containers, long_lists, trees
from .structures.constants import Static
from .variant import Variant

Kinds = tuple[Hashable, ...]
Result = TypeVar("Result")

_WARN_AFTER = 16  # compilations
_MOST_VARIANTS = 128  # past this, the one that was looked up longest ago is dropped
_SHORTCUTS = 16  # signatures that are tried natively, one after another, before a lookup


@frameworks.known_to_dynamo
class Kernel:
    """A Python function that is traced and compiled for the arguments it is called with."""

    # A slot, so that a call reaches native code with no Python function in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], backend: str, options: dict[str, Any]) -> None:
        if not callable(function):
            raise TraceError(
                f"mb.kernel needs a function, not {function!r}", fix="Pass options by keyword."
            )
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = (
            function._function if isinstance(function, Kernel) else function
        )
        self._unbound, self._owners = _unbound(self._function)
        self._options = {"backend": backend, **options}
        self._variants: dict[Hashable, list[Variant]] = {}
        self._ages: dict[Variant, Hashable] = {}  # each one's key, the oldest first
        self._unpackable: set[trees.Node] = set()
        self._forget_shortcuts()
        self._lock = system.Lock()
        self._count = 0
        self._mentions = attributes.Mentions(self._unbound)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__dict__["__qualname__"])  # by reference, like a function

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call that no shortcut has taken."""
        if trace.is_tracing():
            return call_traced(self._unbound, args, kwargs)
        with self._lock:  # another thread's trace may have borrowed one of the objects
            call, variant = self._selected(args, kwargs)
            if not frameworks.among(variant.arguments(call.leaves)):
                self._promote(variant.for_strides(call.leaves))
        return compiled.run(variant, call)

    def _selected(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[trees.Call, Variant]:
        """`_select`, with long lists packed unless the function needs their items one by one."""
        failed: list[trees.Node] = []

        def packed(call: trees.Call) -> tuple[trees.Call, Variant] | None:
            try:
                return self._select(call) if not call.packed or self._may_pack(call) else None
            except attributes.NeededError:
                raise
            except Exception:
                if not 0 < long_lists.size(call.packed) <= trees.MAX_SIZE:
                    raise
                failed.append(call.structure)
                return None

        attempt = functools.partial(self._mentions.attempt, args=args, kwargs=kwargs)
        packs = self._options["backend"] in unrolling.TAKE_ANY_LOOP
        found = attempt(packed, packs=packs) or attempt(self._select)
        self._unpackable.update(failed)
        return found

    def _may_pack(self, call: trees.Call) -> bool:
        if call.structure in self._unpackable or frameworks.among(call.leaves):
            return False
        others = [*call.nodes, *map(attributes.given, call.leaves)]
        return not long_lists.share_rows(call.packed, others)

    def _select(self, call: trees.Call) -> tuple[trees.Call, Variant]:
        """`call` and the variant that serves it, which is traced if it is new."""
        if any(isinstance(leaf, Spec) for leaf in call.leaves):
            raise TraceError("an mb.spec has no data to run on", fix="Pass it to .compile instead.")
        stand_ins, kinds = _described(call)
        variant = self._variant(call, kinds)
        if (aliased := _with_aliases(variant, stand_ins, kinds)) != kinds:
            variant = self._variant(call, aliased)
        return call, variant

    def _variant(self, call: trees.Call, kinds: Kinds) -> Variant:
        # A trace can ask a Python number for its value, but not a JAX tracer that stands for one.
        numbers = tuple([isinstance(leaf, int | float | complex) for leaf in call.leaves])
        # Another library may stage the call, and then needs the shapes of its results.
        key = call.structure, kinds, numbers, frameworks.among(call.leaves) is None
        with self._lock:
            variant = next(
                (x for x in self._variants.get(key, ()) if not x.program.misfit(call)), None
            )
            if variant is None:
                variant = Variant(*self._traced(call, kinds, {}))
                self._variants.setdefault(key, []).append(variant)
                self._count += 1
                if self._count == _WARN_AFTER:
                    last = next(reversed(self._ages)).program
                    reason = _why_again(variant.program, self._variants[key], last)
                    warnings.warn_explicit(reason, UserWarning, *user_line())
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
        self._forget_shortcuts()

    def _promote(self, variant: Variant) -> None:
        """Puts `variant` among those that a call tries without any lookup."""
        if variant in self._recent:
            return
        if len(self._recent) == _SHORTCUTS:
            self._forget_shortcuts()
        self._enter_by(variant.shortcut(self._entry))
        self._recent.append(variant)

    def _forget_shortcuts(self) -> None:
        self._recent: list[Variant] = []
        self._enter_by(self._call)

    def _enter_by(self, entry: Callable[..., Any]) -> None:
        self._entry, self.__call__ = entry, compiled.bound(entry, self._owners)

    def _options_for(self, backend: str) -> dict[str, Any]:
        """Most of the decorator's options are meant only for the decorator's back end."""
        is_own = backend == self._options["backend"]
        kept = self._options.keys() - {"backend"} if is_own else ("bounds_check", "symbols")
        return {key: value for key, value in self._options.items() if key in kept}

    def _traced(
        self, call: trees.Call, kinds: Kinds, given: dict[str, Any], **how: Any
    ) -> tuple[Program, str, dict[str, Any]]:
        """The program, the back end, and the options that are left for it."""
        backend = given.get("backend", self._options["backend"])
        options = self._options_for(backend) | {k: v for k, v in given.items() if k != "backend"}
        bounds_check = options.pop("bounds_check", True)
        protocol.find(backend)
        traced = functools.partial(trace_function, self._unbound, call, kinds, bounds_check, **how)
        is_staged = frameworks.among(call.leaves) is not None
        return unrolling.suited_to(backend, options, traced, is_staged), backend, options

    def _on_example(
        self, use: Callable[[trees.Call], Result], args: Any, options: dict[str, Any]
    ) -> Result:
        """`use` of a call with `args`. The keywords that name parameters leave `options`."""
        code = getattr(self._unbound, "__code__", None)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        kwargs = {name: options.pop(name) for name in list(options) if name in names}
        return self._mentions.attempt(use, [*self._owners, *args], kwargs, shares=False)

    def _traced_example(
        self, args: Any, options: dict[str, Any], static: bool
    ) -> tuple[Program, str, dict[str, Any]]:
        return self._on_example(
            lambda call: self._traced(call, _described(call, static)[1], options), args, options
        )

    def compile(self, *args: Any, **options: Any) -> Compiled:
        """Compiles for arguments like these, each an example or an `mb.spec`.

        >>> double = mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))
        >>> double(np.ones(3, np.float32))
        array([2., 2., 2.], dtype=float32)
        """

        def variant_for(call: trees.Call, kinds: Kinds, **how: Any) -> Variant:
            return Variant(*self._traced(call, kinds, options, **how))

        def compiled_for(call: trees.Call) -> Compiled:
            return Compiled(variant_for, call, _described(call)[1], self._owners)

        return self._on_example(compiled_for, args, options)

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
        call, variant = self._selected([*self._owners, *args], kwargs)
        variant.require_cpu("tuned")
        variant.require_no_generators("tuned")
        program, options = variant.program, variant.given_options
        arguments = variant.arguments(call.leaves)
        framework = frameworks.among(arguments)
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
        return str(self._traced_example(args, options, static=False)[0].module)

    def lower(self, *args: Any, **options: Any) -> str:
        """The back end's own IR, as text.

        The CPU takes `stage="fused"`, `"loops"`, `"llvm"` or `"asm"`.
        """
        program, backend, options = self._traced_example(args, options, static=True)
        options = autotune.tuned(program.module, options) if backend == "cpu" else options
        return protocol.lower(backend, program.module, options)


def _why_again(program: Program, alike: Sequence[Variant], last: Program) -> str:
    """`alike` are the variants for arguments of the same types and shapes. `last` ran before."""
    start = f"'{program.name}' has been compiled {_WARN_AFTER} times, once for each"
    for leaf, (file, line) in program.needed_at.items():
        if len({repr(variant.program.guards.get(leaf)) for variant in alike}) > 1:
            place = f"{os.path.basename(file)}:{line}    {linecache.getline(file, line).strip()}"
            return f"{start} value of '{program.names[leaf]}', which is needed at\n  {place}"
    before = dict(zip(last.names, last.kinds, strict=True))
    for name, kind in zip(program.names, program.kinds, strict=True):
        if name not in before:
            return f"{start} arrangement of its arguments. This time '{name}' is new."
        if kind != before[name] and isinstance(kind, Static):
            return f"{start} shape or constant. This time the constant '{name}' has changed."
    return f"{start} shape or constant. Use .compile(mb.spec(...)) to leave sizes dynamic."


def _unbound(function: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function behind a bound method or a callable object, and the `self` to pass to it."""
    owner, method = function, type(function).__call__
    if isinstance(function, types.MethodType):
        owner, method = function.__self__, function.__func__
    method = method._function if isinstance(method, Kernel) else method
    is_open = isinstance(method, types.FunctionType) and containers.is_mutable(type(owner))
    return (method, (owner,)) if is_open else (function, ())


def _described(call: trees.Call, static: bool = False) -> tuple[Sequence[Any], Kinds]:
    """NumPy's stand-ins for the leaves, and their kinds. Attributes that are no data are constants.

    `static` fixes even the number of entries in a sparse matrix, as some back ends' IR must.
    """

    def describe(structure: trees.Structure, leaves: Sequence[Any]) -> tuple[Sequence[Any], Kinds]:
        stand_ins, kinds = frameworks.describe(frameworks.among(leaves), structure, leaves, static)
        return stand_ins, array_likes.marked(kinds, leaves)

    with contextlib.suppress(ModelBuilderError):
        return describe(call.structure, call.leaves)
    leaves = list(call.leaves)
    for leaf, place in enumerate(trees.places(call.structure)):
        try:
            describe(None, [leaves[leaf]])
        except ModelBuilderError:
            if not place.is_attribute:
                raise
            leaves[leaf] = Static(leaves[leaf])
    return describe(call.structure, leaves)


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
