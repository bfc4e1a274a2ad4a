"""What XLA hands to a native FFI handler, and what every handler has to answer."""

from collections.abc import Callable
from typing import Any

from ...ir import scf
from ...ir.dtypes import I32, I64
from .functions import define
from .pointers import Pointer, call, stack, variable
from .unit import ret

API_VERSION = (0, 3)  # that of the oldest jaxlib that we support; XLA drops older ones in time
# Word offsets in the structures of XLA's c_api.h, which only ever grow at their ends.
_EXTENSION, API, CONTEXT, ARGUMENTS, RESULTS = 1, 2, 3, 7, 12  # in a call frame
LENGTH, BUFFERS = 0, 2  # in its lists of arguments and of results
DATA, RANK, DIMS = 3, 4, 5  # in a buffer
_TYPE, _METADATA = 1, 3  # in an extension
_VERSION, _TRAITS = 3, 4  # in the metadata
_CREATE_ERROR, GET_STREAM, GET_ORDINAL = 6, 10, 23  # in the API
_METADATA_TYPE, _INVALID_ARGUMENT, _ERROR_ARGUMENTS_BYTES = 1, 3, 28


def create_error(frame: Pointer, message: Pointer) -> Any:
    request = stack(I64, 4)
    for word, value in enumerate([_ERROR_ARGUMENTS_BYTES, 0, message, _INVALID_ARGUMENT]):
        request[word] = value
    return call(frame.follow(API).follow(_CREATE_ERROR), [request], Pointer)


def define_handler(name: str, run: Callable[[Pointer, Pointer], None]) -> None:
    """`run(frame, answer)` emits a call's work, and may put an error in `answer[0]`."""
    with define(name, Pointer, [Pointer]) as (frame,):
        extension, answer, is_query = frame.follow(_EXTENSION), variable(0), variable(0)
        with scf.when(extension.address.ne(0)):
            is_query[0] = (extension + _TYPE).of(I32)[0].eq(_METADATA_TYPE).cast(I64)
        with scf.when(is_query[0].ne(0)):
            metadata = extension.follow(_METADATA)
            version = (metadata + _VERSION).of(I32)
            version[0], version[1], (metadata + _TRAITS).of(I32)[0] = *API_VERSION, 0
        with scf.when(is_query[0].eq(0)):
            run(frame, answer)
        ret(answer.follow())
