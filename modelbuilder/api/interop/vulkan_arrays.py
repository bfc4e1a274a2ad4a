"""Kernels on arrays that stay on the Vulkan device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends.vulkan import Shaders
from ...backends.vulkan.host import DeviceArray
from .. import boundary
from ..variant import Variant


def stand_ins(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.stand_in if isinstance(leaf, DeviceArray) else leaf for leaf in leaves]


def on_host(leaves: Sequence[Any]) -> list[Any]:
    return [np.asarray(leaf) if isinstance(leaf, DeviceArray) else leaf for leaf in leaves]


def number_type(leaf: Any) -> None:
    return None


def is_followed(array: Any) -> bool:
    return False


def run(variant: Variant, leaves: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
    """Arrays that come out stay on the device. Any other back end is given copies."""
    if not isinstance(executable := variant.executable, Shaders):
        return variant.run(on_host(leaves))
    signature, arguments = variant.signature, variant.arguments(leaves)

    def on_device(clean: list[Any]) -> list[Any]:
        mixed = [
            x if isinstance(x, DeviceArray) else y for x, y in zip(arguments, clean, strict=True)
        ]
        pairs = zip(executable.run_on_device(signature.name, mixed), signature.results, strict=True)
        return [
            clean[result.tied]
            if result.tied is not None
            else np.array(x)
            if result.kind == "scalar"
            else x
            for x, result in pairs
        ]

    found = boundary.call(signature, on_device, variant.arguments(stand_ins))
    pairs = zip(found, signature.results, strict=True)
    return [x if result.tied is None else arguments[result.tied] for x, result in pairs]
