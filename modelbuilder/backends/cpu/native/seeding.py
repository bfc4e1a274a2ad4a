"""Rules that make and seed generators, in memory laid out as NumPy's functions expect it.

NumPy seeds its generators in code that needs the GIL, so that arithmetic is generated here.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import mlir, scf, symbolic
from ....ir.dtypes import F64, I32, I64, U32, U64
from ....ir.registers import Reg
from ...generators import HAS_NORMAL, NEXT_RAW, NEXT_UINT64, NORMAL, STATE
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.unit import to_i64
from ..calling import linking
from ..loops import tasks
from ..loops.lowering import Lowering, rule

_OWN_STATE = NORMAL + 1  # in words from the handle
_KEY_LENGTH = 624  # of MT19937, whose position follows its key
_POOL = 4  # words in a SeedSequence


def _model(name: str) -> Pointer:
    return Pointer.imported(linking.symbol("generator", name))


def _generator(name: str, state_words: int) -> Pointer:
    """A generator on the stack, with the functions of NumPy's class `name`."""
    generator = stack(I64, _OWN_STATE + state_words)
    generator[STATE] = generator + _OWN_STATE
    for word in range(NEXT_UINT64, NEXT_RAW + 1):
        generator[word] = _model(name)[word]
    return generator


@rule("mb.random.new")
def _new(lowering: Lowering, op: mlir.Operation, *entropy: Reg) -> list[Any]:
    given = {key: ast.literal_eval(x) for key, x in mlir.attribute(op, "state", {}).items()}
    if mlir.attribute(op, "legacy"):
        generator = _generator("MT19937", _KEY_LENGTH // 2 + 1)
        generator[HAS_NORMAL], generator.of(F64)[NORMAL] = given["has_gauss"], given["gauss"]
        packed = np.array([*given["key"], given["pos"], 0], U32).view(I64)
        for number, word in enumerate(packed):
            generator[_OWN_STATE + number] = word
        return [generator.address]
    # A pointer to the 128-bit state and increment, the spare half of a draw, and those two.
    generator = _generator("PCG64", 6)
    own, wide = generator + _OWN_STATE, (generator + _OWN_STATE + 2).of(U64)
    own[0], own.of(U64)[1] = wide, given.get("has_uint32", 0) | given.get("uinteger", 0) << 32
    if given:
        for number, name in enumerate(("state", "inc")):
            wide[2 * number + 1], wide[2 * number] = divmod(given[name], 2**64)
    else:
        seed_high, seed_low, high, low = _expanded(*_words_of(entropy))
        wide[2], wide[3] = low, high = low << 1 | 1, high << 1 | low >> 63
        wide[0], wide[1] = low + seed_low, high + seed_high + (low + seed_low < low).cast(U64)
        call(generator.follow(NEXT_UINT64), [own], I64)
    return [generator.address]


def _words_of(entropy: Sequence[Reg]) -> tuple[Pointer, Reg]:
    """A seed's 32-bit words, padded with zeros, and their number. The system's, if it is empty."""
    words, count = stack(U32, 2 * len(entropy) + _POOL), variable(0)
    for number in range(_POOL):
        words[number] = 0
    if not entropy:
        status = call("getentropy", [words, 4 * _POOL], I32)
        tasks.check(status.eq(0), "BackendError", "the system has no entropy for a seed")
    for value in (x.bitcast(U64) for x in entropy):
        words[count[0]], words[count[0] + 1] = value.cast(U32), (value >> 32).cast(U32)
        count[0] += (value >> 32).ne(0).cast(I64) + 1
    return words, count[0]


def _hasher(start: int, factor: int) -> Callable[[Reg], Reg]:
    state = variable(start, U32)

    def hashed(value: Reg) -> Reg:
        mixed = value.bitcast(U32) ^ state[0]
        state[0] *= factor
        return _folded(mixed * state[0])

    return hashed


def _folded(value: Reg) -> Reg:
    return value ^ value >> 16


def _expanded(words: Pointer, count: Reg) -> list[Reg]:
    """`SeedSequence(words).generate_state(4, np.uint64)`."""
    hashed, pool = _hasher(0x43B0D7E5, 0x931E8875), stack(U32, _POOL)

    def stir(into: int, value: Reg) -> None:
        pool[into] = _folded(pool[into].bitcast(U32) * 0xCA01F9DD - hashed(value) * 0x4973F715)

    for number in range(_POOL):
        pool[number] = hashed(words[number])
    for source, into in np.ndindex(_POOL, _POOL):
        if source != into:
            stir(into, pool[source])
    with scf.loop(_POOL, symbolic.from_reg(count)) as further:
        for into in range(_POOL):
            stir(into, words[further])
    output = _hasher(0x8B51F9DD, 0x58F38DED)
    halves = [output(pool[number % _POOL]).cast(U64) for number in range(8)]
    return [low | high << 32 for low, high in zip(halves[::2], halves[1::2], strict=True)]


@rule("mb.random.seed")
def _seed(lowering: Lowering, op: mlir.Operation, handle: Reg, seed: Reg) -> list[Any]:
    generator, word = Pointer.at(handle), variable(seed.cast(U32), U32)
    is_twister = generator[NEXT_RAW].eq(_model("MT19937")[NEXT_RAW])
    message = "np.random.seed in a kernel needs np.random's own MT19937"
    tasks.check(is_twister, "UnsupportedError", message, (), mlir.where(op))
    key = generator.follow(STATE, U32)
    with scf.loop(0, _KEY_LENGTH) as at:
        key[at] = value = word[0].bitcast(U32)
        word[0] = (value ^ value >> 30) * 1812433253 + to_i64(at + 1).cast(U32)
    key[_KEY_LENGTH], generator[HAS_NORMAL], generator[NORMAL] = _KEY_LENGTH, 0, 0
    return []
