"""Recognises JAX's and PyTorch's arrays, without importing a library that the user has not."""

import functools
import importlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeVar

from ...dsl.core import hooks
from ...errors import TraceError
from ..program import classify, kinds_of
from ..structures import trees
from ..variant import Variant

Class = TypeVar("Class", bound=type)

_ARRAY_CLASSES = {
    "jax": ("jax", "Array"),
    "torch": ("torch", "Tensor"),
    "vulkan": ("modelbuilder.backends.vulkan.host", "DeviceArray"),
}


class Framework(Protocol):
    """A module that lets kernels take and return another library's arrays."""

    def stand_ins(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves`, with a NumPy array of the same type in place of each of the library's."""

    def number_type(self, leaf: Any) -> type | None:
        """The Python number that `leaf` is promoted like, if it is an array that stands for one."""

    def is_followed(self, array: Any) -> bool:
        """Whether the library may be differentiating or recording what is done with `array`."""

    def on_host(self, leaves: Sequence[Any]) -> list[Any]:
        """Like `stand_ins`, but the arrays are sure to hold the data."""

    def run(self, variant: Variant, leaves: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
        """Like `variant.run`, but the results are the library's arrays."""


def among(leaves: Sequence[Any]) -> Framework | None:
    """The library that some of `leaves` come from."""
    for name, (module, array) in _ARRAY_CLASSES.items():
        class_ = getattr(sys.modules.get(module), array, None)
        if class_ and any(isinstance(leaf, class_) for leaf in leaves):
            return importlib.import_module(f"{__package__}.{name}_arrays")
    return None


@hooks.require_constant.define
def _require_constant(array: Any) -> None:
    if (framework := among([array])) and framework.is_followed(array):
        message = "a captured array is a constant, but this one is being differentiated or recorded"
        raise TraceError(message, fix="Pass it to the kernel as an argument.")


def known_to_dynamo(class_: Class) -> Class:
    """Makes `torch.compile` call a function of ours in place of an instance of `class_`.

    These are the attributes by which it unwraps a function. They need no import of PyTorch.
    """
    function = functools.cached_property(
        lambda self: importlib.import_module(f"{__package__}.torch_arrays").for_dynamo(self)
    )
    function.__set_name__(class_, "__original_fn")
    for name, value in {"__script_if_tracing_wrapper": True, "__original_fn": function}.items():
        setattr(class_, name, value)
    return class_


def describe(
    framework: Framework | None,
    structure: trees.Structure,
    leaves: Sequence[Any],
    static: bool = False,
) -> tuple[Sequence[Any], tuple[Hashable, ...]]:
    """The leaves to trace a call with, and their kinds."""
    stand_ins = framework.stand_ins(leaves) if framework else leaves
    kinds = tuple(map(classify, stand_ins)) if static else kinds_of(structure, stand_ins)
    if framework:
        pairs = zip(leaves, kinds, strict=True)
        kinds = tuple(framework.number_type(leaf) or kind for leaf, kind in pairs)
    return stand_ins, kinds
