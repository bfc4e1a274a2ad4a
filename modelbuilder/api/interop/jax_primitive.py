"""A function as a JAX primitive, so that it can be part of a user's own JAX program.

On the CPU the primitive is a custom call into our native code, and on a TPU or a GPU it is what
that back end makes.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching
from jax.interpreters import mlir as jax_mlir

from ... import system
from ...backends import cpu, protocol
from ...backends.cpu.calling import ffi
from ...backends.xla.executable import Known, Replayed
from ...ir import effects, mlir, routines, trace
from ...ir.mlir import ir
from .splitting import Traced

_DEVICE_BACKENDS = ("cuda", "rocm", "tpu")  # named as JAX names their platforms

# XLA cannot forget a target, so these last as long as the process. Equal kernels share one.
_handlers: dict[str, ffi.Handler] = {}
_lock = system.Lock()


class Staged:
    """A function that writes none of its arguments, and all that JAX needs to know about it."""

    def __init__(
        self, traced: Traced, backend: str, options: dict[str, Any], is_derived: bool = False
    ) -> None:
        self.traced, self.signature, self.is_derived = traced, traced.signature, is_derived
        self.backend, self.options = backend, options
        self.derivatives: dict[Hashable, Any] = {}
        # A failed factorization leaves NaN in that matrix's results, which is what JAX does.
        self.module = _without(
            traced.module, lambda op: mlir.attribute(op, "error") == "LinAlgError"
        )
        ops = list(mlir.walk(self.module.operation))
        self.has_effects = any(map(_has_effect, ops))
        self._has_dynamic_shapes = any(
            mlir.DYNAMIC in getattr(result.type, "shape", ()) for op in ops for result in op.results
        )
        self._handler: ffi.Handler | None = None
        self._jitted = jax.jit(self._apply, static_argnums=(0, 1, 2), inline=True)

    def __repr__(self) -> str:
        return self.signature.name

    @functools.cached_property
    def executable(self) -> Any:
        with _lock:
            return protocol.compile(self.backend, self.module, self.options)

    @functools.cached_property
    def replayed(self) -> Any:
        """For a platform that has no back end of ours."""
        silent = _without(self.module, lambda op: routines.rule_name(op) == "mb.print")
        return protocol.compile("xla", silent, {})

    def for_platform(self, platform: str) -> protocol.HasJaxCall:
        backend = protocol.find(platform)
        assert isinstance(backend, protocol.HasForJax)
        with trace.activated(None), self.module.context, ir.Location.unknown():
            return backend.for_jax(self.module)

    @functools.cached_property
    def target(self) -> str:
        """The name under which XLA knows the native code."""
        # The C functions that it was given are told apart by their addresses, which repr shows.
        identity = repr((cpu.fingerprint(self.module), self.options)).encode()
        name = self.signature.name.encode("ascii", "ignore").decode()
        target = f"modelbuilder_{name}_{hashlib.sha256(identity).hexdigest()[:32]}"
        with _lock:
            if target not in _handlers:
                handler = ffi.Handler(self.executable.code, self.signature, self.has_effects)
                _handlers[target] = handler
                capsule = jax.ffi.pycapsule(handler.function)  # type: ignore[no-untyped-call]
                jax.ffi.register_ffi_target(target, capsule, "cpu")
        self._handler = _handlers[target]
        return target

    def __call__(self, operands: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """The results for checked operands. `sizes` are the values of the dynamic sizes."""
        known = self._known(operands)
        narrow = not jax.enable_x64.value
        try:
            # Inside, types are NumPy's, whatever JAX has been set to.
            with jax.enable_x64(True):
                results = self._jitted(tuple(sizes), known, narrow, *operands)
            if self._handler and not any(isinstance(x, jax.core.Tracer) for x in results):
                jax.block_until_ready(results)  # type: ignore[no-untyped-call]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            for failure in reversed(self._handler.failures.copy()) if self._handler else ():
                if str(failure) in str(error):
                    raise copy.copy(failure) from None  # whose traceback we do not keep alive
            raise
        return results

    def _known(self, operands: Sequence[Any]) -> Known:
        """The integers that XLA may need as constants, since its shapes are all static."""
        if not self._has_dynamic_shapes:
            return ()
        pairs = enumerate(zip(operands, self.signature.parameters, strict=True))
        return tuple(
            (number, int(x))
            for number, (x, parameter) in pairs
            if parameter.kind == "scalar" and x.dtype.kind in "iu" and isinstance(x, np.ndarray)
        )

    @property
    def is_replayed(self) -> bool:
        return self.backend != "cpu" and isinstance(self.executable, Replayed)

    def _apply(self, sizes: tuple[int, ...], known: Known, narrow: bool, *operands: Any) -> Any:
        with jax.enable_x64(not narrow):
            dtypes = tuple(jax.dtypes.canonicalize_dtype(x.dtype) for x in self.signature.results)
        call = Call(self, (), dtypes, known, narrow)
        if self.is_replayed:
            shapes = tuple(x.shape for x in call.program(operands).out_avals)
        else:
            shapes = self.traced.result_shapes(sizes)
        return call._replace(shapes=shapes).bind(*operands)


def _without(module: mlir.Module, is_unwanted: Callable[[mlir.Operation], bool]) -> mlir.Module:
    kept = mlir.clone(module)
    for op in list(filter(is_unwanted, mlir.walk(kept.operation))):
        op.erase()
    return kept


def _has_effect(op: mlir.Operation) -> bool:
    name = routines.rule_name(op)
    return name == "mb.print" or (
        name == "func.call" and not effects.has_body(effects.callee_of(op))
    )


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, marks `arrays` as differing along each mesh axis that any does."""

    def axes(x: Any) -> set[Any]:
        return set(jax.typeof(x).mat.varying)

    every = set().union(*map(axes, arrays))
    return [
        jax.lax.pcast(x, tuple(sorted(every - axes(x))), to="varying") if every - axes(x) else x
        for x in arrays
    ]


class Call(NamedTuple):
    """The primitive's one parameter."""

    staged: Staged
    shapes: tuple[tuple[int, ...], ...]  # of the results, without the axes of `jax.vmap`
    dtypes: tuple[Any, ...]  # of the results, as the user gets them
    known: Known
    narrow: bool  # whether `jax_enable_x64` is off
    # For each `jax.vmap`, outermost first: which operands have a leading axis for it.
    maps: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        return "vmap(" * len(self.maps) + repr(self.staged) + ")" * len(self.maps)

    def bind(self, *operands: Any) -> list[Any]:
        with jax.enable_x64(True):
            return kernel_p.bind(*_varying_alike(operands), call=self)

    def program(self, operands: Sequence[Any]) -> Any:
        """The jaxpr of a back end that replays."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]  # type: ignore[no-untyped-call]
        with jax.enable_x64(True):
            return jax.make_jaxpr(functools.partial(self.traced, self.staged.executable))(*types)

    def batch_shapes(self, operands: Sequence[Any]) -> list[tuple[int, ...]]:
        """Each operand's size along each mapped axis, which is 1 if it does not have that axis."""
        sizes = [iter(x.shape) for x in operands]
        return [
            tuple(next(own) if mapped[number] else 1 for mapped in self.maps)
            for number, own in enumerate(sizes)
        ]

    def result_types(self, operands: Sequence[Any], mapped: bool = True) -> list[Any]:
        batch = np.broadcast_shapes(*self.batch_shapes(operands)) if mapped else ()
        first = operands[0]
        like = first if isinstance(first, jax.core.ShapedArray) else jax.typeof(first)
        whole = like.sharding.update(spec=())
        return [
            like.update(shape=(*batch, *shape), dtype=result.dtype, weak_type=False, sharding=whole)
            for shape, result in zip(self.shapes, self.staged.signature.results, strict=True)
        ]

    def converting(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """Applies a function that has the IR's own dtypes to the user's."""
        pairs = zip(operands, self.staged.signature.parameters, strict=True)
        results = function(*(jax.lax.convert_element_type(x, p.dtype) for x, p in pairs))
        return list(map(jax.lax.convert_element_type, results, self.dtypes))

    def mapped(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        for mapped in reversed(self.maps):
            function = jax.vmap(function, [0 if has_axis else None for has_axis in mapped])
        return self.converting(function, operands)

    def traced(self, executable: Any, *operands: Any) -> list[Any]:
        """Calls an executable that JAX can trace."""

        def one(*arrays: Any) -> Any:
            arguments = dict(enumerate(arrays)) | dict(self.known)
            return executable.jax_call(self.staged.signature.name, *arguments.values())

        if self.maps and not isinstance(executable, Replayed):  # a Mosaic call has no batching rule
            return self.mapped(jax.custom_batching.sequential_vmap(one), operands)  # type: ignore[no-untyped-call]
        return self.mapped(one, operands)

    def native(self, *operands: Any) -> Sequence[Any]:
        """The custom call. It loops over the mapped axes itself, so nothing is copied for them."""
        ranks = [len(parameter.shape) for parameter in self.staged.signature.parameters]
        aligned = [
            x.reshape(batch + x.shape[x.ndim - rank :])
            for x, batch, rank in zip(operands, self.batch_shapes(operands), ranks, strict=True)
        ]
        types, has_effects = self.result_types(operands), self.staged.has_effects
        function = jax.ffi.ffi_call(self.staged.target, types, has_side_effect=has_effects)
        return self.converting(function, aligned)

    def on_host(self, *operands: Any) -> list[Any]:
        """Calls back to an executable that only takes NumPy arrays."""
        staged = self.staged

        def run(*words: Any) -> list[Any]:
            pairs = zip(words, staged.signature.parameters, strict=True)
            arrays = [np.array(x).view(parameter.dtype)[..., 0] for x, parameter in pairs]
            results = staged.executable.run(staged.signature.name, arrays)
            return [np.array(x, order="C")[..., None].view(np.uint8) for x in results]

        def one(*arrays: Any) -> list[Any]:
            # The data go as bytes, because a callback narrows 64-bit types unless x64 is on.
            types = self.result_types(arrays, mapped=False)
            sized = [jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize), np.uint8) for x in types]  # type: ignore[no-untyped-call]
            words = [x[..., None].view(np.uint8) for x in arrays]
            found = jax.pure_callback(run, sized, *words, vmap_method="sequential")
            return [x.view(type_.dtype)[..., 0] for x, type_ in zip(found, types, strict=True)]

        return self.mapped(one, operands)


kernel_p: Any = jax.extend.core.Primitive("modelbuilder")
kernel_p.multiple_results = True


def eager_rule(primitive: Any, parameter: str) -> Callable[..., Any]:
    """How a primitive with one parameter runs outside `jax.jit`: compiled all the same."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(value: Any, *operands: Any) -> Any:
        return primitive.bind(*operands, **{parameter: value})

    def eager(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False), jax.enable_x64(True):
            return compiled(parameters[parameter], *operands)

    return eager


@functools.cache
def _side_effects() -> Any:
    """How JAX marks a custom call that must run even if its results are unused."""
    return jax.make_jaxpr(jax.ffi.ffi_call("", (), has_side_effect=True))().effects


def _abstract(*operands: Any, call: Call) -> tuple[list[Any], Any]:
    pairs = zip(call.result_types(operands), call.dtypes, strict=True)
    types = [type_.update(dtype=dtype) for type_, dtype in pairs]
    if not call.staged.has_effects:
        return types, frozenset()
    return types, call.program(operands).effects if call.staged.is_replayed else _side_effects()


def _lower(platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
    staged = call.staged
    function: Callable[..., Any]
    if staged.backend != "cpu":
        is_traceable = isinstance(staged.executable, protocol.HasJaxCall)
        function = (
            functools.partial(call.traced, staged.executable) if is_traceable else call.on_host
        )
    elif platform == "cpu":
        function = call.native
    else:
        # Mosaic has no room for all that a backward pass keeps.
        is_ours = platform is not None and not (platform == "tpu" and staged.is_derived)
        executable = staged.for_platform(str(platform)) if is_ours else staged.replayed
        function = functools.partial(call.traced, executable)
    with jax.enable_x64(True):
        return jax_mlir.lower_fun(function, multiple_results=True)(context, *operands)


for _platform in ("cpu", *_DEVICE_BACKENDS, None):
    jax_mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), _platform)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    mapped = tuple(axis is not None for axis in axes)
    with jax.enable_x64(True):
        moved = [
            x if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        results = kernel_p.bind(*moved, call=call._replace(maps=(mapped, *call.maps)))
    return results, [0] * len(results)


kernel_p.def_impl(eager_rule(kernel_p, "call"))
kernel_p.def_effectful_abstract_eval(_abstract)
batching.primitive_batchers[kernel_p] = _batch
