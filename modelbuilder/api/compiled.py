"""A kernel compiled for one signature."""

import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import MethodType
from typing import Any

from ..dsl.core.functions import Spec
from ..dsl.flow.attempts import UNROLL_LIMITS
from ..errors import TraceError
from ..ir import trace
from . import boundary
from .interop import array_likes, frameworks
from .program import can_specialise, with_constant_attributes
from .structures import attributes, trees
from .variant import Variant

_SHORTCUTS = 8  # layouts that are tried natively


@frameworks.known_to_dynamo
class Compiled:
    """What `kernel.compile` returns. Call it like the kernel, with arguments of the same types."""

    # A slot, so that a call reaches native code with no Python function in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self,
        variant_for: Callable[..., Variant],
        example: trees.Call,
        kinds: tuple[Hashable, ...],
        owners: Sequence[Any],
    ) -> None:
        """`variant_for` takes a call and its kinds, and then the keywords of `trace_function`."""
        self._variant_for, self._variant = variant_for, variant_for(example, kinds)
        self._for_array_likes = {self._variant.program.kinds: self._variant}
        self._staged: Variant | None = None
        self._example = _without_data(example, kinds)
        self._attribute = attributes.skipping_like(example)
        self._owners, self._native = owners, list[Variant]()
        self._entry: Callable[..., Any] = self._call
        self._promote(self._variant)

    def _promote(self, variant: Variant) -> None:
        if variant not in self._native and len(self._native) < _SHORTCUTS:
            self._native.append(variant)
            self._entry = variant.shortcut(self._entry)
            self.__call__ = bound(self._entry, self._owners)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call that no shortcut has taken."""
        variant, program = self._variant, self._variant.program
        call = trees.Call.of(args, kwargs, shares=False, attribute=self._attribute)
        if call.structure != program.structure:
            message = f"'{program.name}' was compiled for the arguments {list(program.names)}"
            raise TraceError(f"{message}, but got {len(args) + len(kwargs)} arranged differently")
        self._require_fit(variant, call)
        if (kinds := array_likes.marked(program.kinds, call.leaves)) != program.kinds:
            if kinds not in self._for_array_likes:  # their operations have not been tried yet
                boundary.check(variant.signature, variant.arguments(call.leaves))
                self._for_array_likes[kinds] = self._variant_for(call, kinds)
            self._require_fit(variant := self._for_array_likes[kinds], call)
        elif not frameworks.among(call.leaves):
            self._promote(variant.for_strides(call.leaves))
        elif variant.has_guessed_shapes:  # JAX may need them static
            self._staged = self._staged or self._variant_for(call, kinds)
            self._require_fit(variant := self._staged, call)
        return run(variant, call)

    @staticmethod
    def _require_fit(variant: Variant, call: trees.Call) -> None:
        if needed := variant.program.misfit(call):
            fix = "Compile it again, or call the kernel itself."
            raise TraceError(f"'{variant.program.name}' was compiled for {needed}", fix=fix)

    def __repr__(self) -> str:
        signature = self._variant.signature
        return f"<compiled {signature.name}({', '.join(map(str, signature.parameters))})>"

    def export(
        self, folder: str | os.PathLike[str], *, name: str | None = None, cpu: str | None = None
    ) -> tuple[Path, Path]:
        """Writes NAME.h and NAME.o, for a C program that has no Python, and returns their paths.

        `name` defaults to the function's. `cpu` is one of LLVM's names, such as "x86-64-v3", and
        defaults to this machine's.

        >>> import tempfile
        >>> double = mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     header, _ = double.export(folder, name="twice")
        ...     print(*(line for line in header.read_text().split("\\n") if "int twice" in line))
        int twice(const float *x, float *result, int64_t x_size0);
        """
        from ..backends.cpu.calling import export  # few programs need it

        self._variant.require_cpu("exported")
        self._variant.require_no_generators("exported")
        variant, example = self._variant, self._example
        # C has no objects, so what they hold is compiled in. So is a number that decides anything.
        kinds = with_constant_attributes(example, variant.program.kinds)
        may_decide = variant.program.has_guessed and any(map(can_specialise, example.leaves))
        may_decide |= variant.has_guessed_shapes
        if may_decide or kinds != variant.program.kinds:
            variant = self._variant_for(example, kinds, least_limit=UNROLL_LIMITS[1] * may_decide)
        program = variant.program
        if program.has_hidden_results:
            message = f"'{program.name}' rebinds parts of its arguments, which C cannot do"
            raise TraceError(
                message, fix="Return the new values, or assign in place: w[...] = new."
            )
        if name is None:
            name = "<lambda>" if program.name == "lambda" else program.name
        fixed = {program.passed.index(leaf): value for leaf, value in program.guards.items()}
        with trace.activated(None):
            header, code = export.build(program.module, name, cpu, fixed, variant.options)
        paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths[0].write_text(header, encoding="utf-8")
        paths[1].write_bytes(code)
        return paths


def _without_data(call: trees.Call, kinds: Sequence[Hashable]) -> trees.Call:
    """`call` with specs for its arrays, so that it keeps none alive, unless it has objects."""
    if any(place.is_attribute for place in trees.places(call.structure)):
        return call
    pairs = zip(call.leaves, kinds, strict=True)
    leaves = [kind if type(kind) is Spec else leaf for leaf, kind in pairs]
    return trees.Call(call.structure, [None] * len(call.arguments), leaves, call.rebuilt(leaves)[2])


def bound(function: Callable[..., Any], owners: Sequence[Any]) -> Callable[..., Any]:
    """`function` with its `self` filled in, if it has one."""
    return MethodType(function, *owners) if owners else function


def run(variant: Variant, call: trees.Call) -> Any:
    """Makes a call that `variant` serves, converting whatever needs it."""
    leaves = list(call.leaves)
    for leaf in variant.program.fixed.keys() - variant.program.guards.keys():
        if leaf not in variant.program.generators:
            leaves[leaf] = None  # a constant, even if it is another library's array
    if framework := frameworks.among(leaves):
        results = framework.run(variant, leaves, framework.stand_ins(leaves))
    else:
        results = variant.run(leaves)
    return variant.program.assemble(call, results)
