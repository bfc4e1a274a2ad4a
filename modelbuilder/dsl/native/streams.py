"""Sources of random numbers: the generators that a kernel is passed, captures or makes.

In the module a stream is an integer handle. One from outside is a hidden last argument, so that
every call draws from the real generator. One that the kernel seeds with constants stays a NumPy
object, and gives constants, until a loop or a traced parameter needs it at run time.
"""

import functools
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from ...errors import DomainError, TraceError, UnsupportedError
from ...ir import dtypes, mlir, routines, trace
from ...ir.dtypes import I64, U64
from ...ir.mlir import ir
from ...ir.signature import attributes_of
from ..core import dispatch, operands
from ..core.values import Value, describe

# Each takes a stream, and then the arguments of NumPy's method. `draws` fills them.
METHODS: dict[str, Callable[..., Any]] = {}
LEGACY_METHODS: dict[str, Callable[..., Any]] = {}

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_PATIENCE = 0.5  # seconds, to see whether another thread is drawing
_FROZEN = "so every call of the kernel would repeat the same numbers"


@dataclass
class _Sources:
    """What one trace draws from."""

    is_collected: bool = False  # so that its caller will pass the hidden arguments
    outside: list[Any] = field(default_factory=list)  # a leaf's number, or a captured generator
    captured: dict[int, "Stream"] = field(default_factory=dict)
    made: dict[int, tuple[Any, trace.Region]] = field(default_factory=dict)  # seeded in the kernel


def is_generator(x: Any) -> bool:
    module = sys.modules.get("numpy.random")
    return module is not None and type(x) in (module.Generator, module.RandomState)


class Stream:
    """A `Generator` or a `RandomState`, as a kernel sees it."""

    def __init__(self, class_: type, handle: Callable[[], mlir.Value], home: trace.Region) -> None:
        self._class, self._handle, self._home = class_, handle, home
        self.is_legacy = issubclass(class_, np.random.RandomState)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(self._class, name)):
            raise AttributeError(f"a generator in a kernel has no attribute '{name}'")
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        title = f"np.random.{name}" if self.is_legacy else f"Generator.{name}"
        if (method := (LEGACY_METHODS if self.is_legacy else METHODS).get(name)) is None:
            has_new = self.is_legacy and name in METHODS
            fix = "Use np.random.default_rng()." if has_new else "Call it outside the kernel."
            raise UnsupportedError(f"{title} is not supported in a kernel", fix=fix)
        return dispatch.checked(method, title, self, *args, **kwargs)

    def handle(self) -> mlir.Value:
        """The operand of a draw at the insertion point."""
        trace.require_visible(self._home)
        if trace.current().region.is_parallel_to(self._home):
            raise TraceError(
                "the iterations of mb.prange would race for this generator",
                fix="Make one in each iteration: rng = np.random.default_rng([seed, i]).",
            )
        return self._handle()


class _Seeded(Stream):
    """A generator whose state is known while tracing, until the compiled code draws from it."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._is_known = generator, True
        self._start = _new(type(generator), [])
        _current().made[id(self)] = self, trace.current().region
        super().__init__(type(generator), self._take_over, trace.current().region)

    def _take_over(self) -> mlir.Value:
        if self._is_known:
            self._start.owner.attributes["state"] = trace.to_attribute(_state_of(self._generator))
            self._is_known = False
            trace.on_discard(lambda: setattr(self, "_is_known", True))
        return self._start

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        is_here = self._is_known and trace.current().region is self._home
        if not is_here or operands.has_traced([*args, *kwargs.values()]):
            return super()._call(name, *args, **kwargs)
        _rewind_on_discard(self._generator)
        result = getattr(self._generator, name)(*args, **kwargs)
        if name == "spawn":
            return list(map(_Seeded, result))
        is_numeric = isinstance(result, np.ndarray) and result.dtype in dtypes.ALL
        return operands.constant(result) if is_numeric else result


def _rewind_on_discard(generator: Any) -> None:
    """Part of a trace may be thrown away and traced again, and must then draw the same numbers."""
    if isinstance(generator, random.Random):
        trace.on_discard(functools.partial(generator.setstate, generator.getstate()))
    elif isinstance(generator, np.random.RandomState):
        trace.on_discard(functools.partial(generator.set_state, _full_state(generator)))
    else:
        bits = getattr(generator, "bit_generator", generator)
        trace.on_discard(functools.partial(setattr, bits, "state", bits.state))


def _state_of(generator: Any) -> dict[str, Any]:
    """A generator's state, with each number in it as text, since some have 128 bits."""
    state, is_legacy = _full_state(generator), isinstance(generator, np.random.RandomState)
    if state.pop("bit_generator") != ("MT19937" if is_legacy else "PCG64"):
        fix = "Use np.random.default_rng, or make the generator outside the kernel."
        raise UnsupportedError("a kernel cannot make this kind of generator at run time", fix=fix)
    state |= state.pop("state")
    return {name: repr(np.asarray(value).tolist()) for name, value in state.items()}


def _new(class_: type, entropy: list[mlir.Value]) -> mlir.Value:
    is_legacy, handle = issubclass(class_, np.random.RandomState), dtypes.element_type(I64)
    return routines.call_routine("random.new", entropy, [handle], legacy=is_legacy)[0]


def _current() -> _Sources:
    if not (sources := trace.current().note(_Sources)).is_collected:
        raise UnsupportedError("random numbers work only in a function decorated with @mb.kernel")
    return sources


def _from_outside(class_: type, source: Any) -> Stream:
    """The stream for a captured generator, or for the one that is the leaf with this number."""
    state, sources = trace.current(), _current()

    def add_argument() -> mlir.Value:
        function, type_ = state.function, dtypes.element_type(I64)
        facts = [*attributes_of(function, "arg"), {"mb.dtype": "int64", "mb.name": "generator"}]
        inputs = [*mlir.attribute(function, "function_type").inputs, type_]
        function.attributes["function_type"] = trace.to_attribute(ir.FunctionType.get(inputs, []))
        function.attributes["arg_attrs"] = trace.to_attribute(facts)
        sources.outside.append(source)
        return mlir.body(function).add_argument(type_, function.location)

    return Stream(class_, functools.cache(add_argument), state.root)


def passed(leaves: Sequence[Any]) -> dict[int, Stream]:
    """The stream for each of a call's leaves that is a generator."""
    return {i: _from_outside(type(x), i) for i, x in enumerate(leaves) if is_generator(x)}


def _captured(generator: Any) -> Stream:
    known = _current().captured
    if id(generator) not in known:
        known[id(generator)] = _from_outside(type(generator), generator)
    return known[id(generator)]


@contextmanager
def collected(state: trace.Trace, reachable: Iterable[Any]) -> Iterator[list[Any]]:
    """Lets a trace draw random numbers. Yields the source of each hidden argument, in order.

    Refuses the trace if it has itself advanced a global generator, or one that is `reachable`.
    """
    watched = [random, *filter(is_generator, reachable)]
    watched += [_global_state()] if "numpy.random" in sys.modules else []
    sources, before = state.note(_Sources), _fingerprint(watched)
    sources.is_collected = True
    yield sources.outside
    for op in mlir.walk(state.function) if sources.made else ():
        if routines.rule_name(op) == "mb.random.new" and not list(op.result.uses):
            op.erase()
    if (after := _fingerprint(watched)) != before:
        time.sleep(_PATIENCE * (threading.active_count() > 1))
        if _fingerprint(watched) == after:  # or else it is another thread that draws
            message = f"code that a kernel cannot see into drew random numbers, {_FROZEN}"
            raise TraceError(message, fix="Draw them in the kernel itself, or pass them in.")


def _fingerprint(generators: Sequence[Any]) -> bytes:
    states = (x.getstate() if x is random else _full_state(x) for x in generators)
    return pickle.dumps(list(states))


def _full_state(generator: Any) -> dict[str, Any]:
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def _entropy(seed: Any) -> Iterator[mlir.Value]:
    """The integers in a seed. A constant is split into 32-bit words, as NumPy would split it."""
    if isinstance(seed, list | tuple) or np.ndim(seed):
        for item in seed:
            yield from _entropy(item)
        return
    number = operands.scalar_if_no_axes(operands.as_operand(seed))
    if not (isinstance(number, int) or dtypes.is_integer(operands.result_type(number))):
        raise TraceError(f"a seed must be made of integers, not {describe(seed)}")
    operands.require_all(number >= 0, DomainError, "a seed cannot be negative")
    if isinstance(number, Value):
        yield operands.to_reg(number.astype(U64), U64).value
        return
    for shift in range(0, max(int(number).bit_length(), 1), 32):
        yield operands.to_reg(int(number) >> shift & 0xFFFFFFFF, U64).value


@dispatch.stands_in_for("numpy.random.default_rng", "numpy.random.Generator")
def _default_rng(seed: Any = None) -> Stream:
    if type(seed) in (Stream, _Seeded):
        return seed
    if isinstance(seed, np.random.Generator):
        return _captured(seed)
    if seed is None or operands.has_traced(seed):
        handle = _new(np.random.Generator, [] if seed is None else list(_entropy(seed)))
        return Stream(np.random.Generator, lambda: handle, trace.current().region)
    generator = np.random.default_rng(seed)
    is_shared = isinstance(seed, np.random.BitGenerator | np.random.RandomState)
    return _captured(generator) if is_shared and not _is_made_here(seed) else _Seeded(generator)


@dispatch.stands_in_for("numpy.random.RandomState")
def _random_state(seed: Any = None) -> Stream:
    if seed is None or (isinstance(seed, np.random.BitGenerator) and not _is_made_here(seed)):
        fix = "Give it a seed, or use np.random.default_rng()."
        raise UnsupportedError("a kernel cannot make this RandomState", fix=fix)
    stream = _Seeded(np.random.RandomState(0 if operands.has_traced(seed) else seed))
    if operands.has_traced(seed):
        stream.seed(seed)
    return stream


def _is_made_here(x: Any) -> bool:
    return _current().made.get(id(x), (None, None))[1] is trace.current().region


def _seeded_only(module: str, name: str) -> None:
    @dispatch.stands_in_for(f"{module}.{name}")
    def make(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in (*args, *kwargs.values()) if x is not None]
        if given and not operands.has_traced(given):
            made = getattr(sys.modules[module], name)(*args, **kwargs)
            _current().made[id(made)] = made, trace.current().region
            return made
        if name == "PCG64":
            return _default_rng(*args, **kwargs)
        fix = "Use np.random.default_rng(seed), where the seed may be a list."
        raise UnsupportedError(f"{name} in a kernel needs a constant seed", fix=fix)


for _name in (*_BIT_GENERATORS, "SeedSequence"):
    _seeded_only("numpy.random", _name)
_seeded_only("random", "Random")


@dispatch.stands_in_for_methods("numpy.random.Generator", "numpy.random.RandomState")
def _numpy_method(method: Any) -> Callable[..., Any] | None:
    if isinstance(getattr(method, "__func__", None), FunctionType):  # a subclass's own
        return None
    return functools.partial(_captured(method.__self__)._call, method.__name__)


def _global_state() -> Any:
    return np.random.random.__self__  # type: ignore[attr-defined]


def _global(name: str, method: str) -> None:
    @dispatch.stands_in_for(f"numpy.random.{name}")
    def call(*args: Any, **kwargs: Any) -> Any:
        return _captured(_global_state())._call(method, *args, **kwargs)


_global("seed", "seed")
_global("ranf", "random_sample")
_global("sample", "random_sample")


def _refusal(title: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        fix = "Draw from an np.random.Generator, or from np.random itself."
        raise UnsupportedError(f"{title} would run only while tracing, {_FROZEN}", fix=fix)

    return refuse


@dispatch.stands_in_for_methods("random.Random", "numpy.random.BitGenerator")
def _other_method(method: Any) -> Callable[..., Any] | None:
    if not _is_made_here(method.__self__):
        return _refusal(f"random.{method.__name__}")
    _rewind_on_discard(method.__self__)
    return None


for _name in ("os.urandom", "torch.rand", "torch.randn", "torch.randint", "torch.randperm"):
    dispatch.stands_in_for(_name)(_refusal(_name))
