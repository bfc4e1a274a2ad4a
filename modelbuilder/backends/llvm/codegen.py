"""From a unit's loops to LLVM, to an object file, and into the process."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from ...errors import BackendError
from ...ir import mlir
from ...ir.dtypes import I32
from ...ir.mlir import ir
from ...ir.registers import Reg
from . import halves, literals, polls, stores, unit
from .target import Target
from .unit import FAIL as FAIL
from .unit import Unit

# A fork waits for any call into LLVM to end, or the child would inherit llvmlite's lock, held.
_lock = llvm.ffi.lib._lock
os.register_at_fork(
    before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__
)

_library_numbers = itertools.count()


_MOST_BLOCKS = 5000
# To roll back, it would record each op that follows each loop, which takes quadratic memory.
_TO_BRANCHES = "convert-scf-to-cf{allow-pattern-rollback=false}"


@functools.cache
def machine(target: Target, level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


def _finish_branches(module: mlir.Module) -> None:
    """Says what structured loops cannot, once they have become branches."""
    # The calls are picked out first, since even the name of an erased op is freed memory.
    for op in [op for op in mlir.walk(module.operation) if op.name == "llvm.call"]:
        callee = mlir.attribute(op, "callee", "")
        if callee == FAIL:
            op.block.operations[-1].erase()
            with ir.InsertionPoint(op.block):
                one = ir.IntegerAttr.get(unit.native_type(I32), 1)
                made = ir.Operation.create("llvm.mlir.constant", [one.type], None, {"value": one})
                unit.ret(Reg(made.result))
        elif callee.startswith(polls.ASK):  # which is rare
            for branch in (block.operations[-1] for block in op.block.predecessors):
                if branch.name == "llvm.cond_br" and branch.successors[0] == op.block:
                    branch.attributes["branch_weights"] = ir.DenseI32ArrayAttr.get([1, 2**20])


def _is_vast(module: Any, text: str) -> bool:
    """Whether a function has too many blocks for the loop passes, which are quadratic in them."""
    sizes = (sum(1 for _ in function.blocks) for function in module.functions)
    return text.count("\n") > _MOST_BLOCKS and max(sizes) > _MOST_BLOCKS


def to_llvm(state: Unit) -> Any:
    """The unit as an optimised LLVM module."""
    if state.polls:
        polls.insert(state)
    if state.target.is_arm:
        stores.split_odd(state.module)
    if state.target.is_x86 and not state.target.has("f16c"):
        halves.define_if_needed(state.module)
    if state.options.pipeline:
        mlir.run_passes(state.module, state.options.pipeline)
    conversion = f"iree-convert-to-llvm{{target-triple={state.target.triple}}}"
    mlir.run_passes(state.module, f"{_TO_BRANCHES},{conversion},reconcile-unrealized-casts")
    _finish_branches(state.module)
    text = literals.downgrade(mlir.to_llvm_text(state.module))
    module = llvm.parse_assembly(text, llvm.create_context())
    target_machine = machine(state.target, state.options.llc_opt_level)
    module.data_layout = str(target_machine.target_data)
    level = state.options.llvm_opt_level
    tuning = llvm.create_pipeline_tuning_options(level)
    tuning.slp_vectorization = True
    builder = llvm.create_pass_builder(target_machine, tuning)
    is_vast = _is_vast(module, text)
    if (state.has_scalar_loops and not is_vast) or not level:
        passes = builder.getModulePassManager()
    else:  # our own loops are already vectorised and hoisted, so they need only tidying
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        if not is_vast:
            passes.add_loop_rotate_pass()
    passes.run(module, builder)
    return module


def to_object(state: Unit) -> bytes:
    return bytes(machine(state.target, state.options.llc_opt_level).emit_object(to_llvm(state)))


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """Loads an object file. The result maps `exports` to addresses, and unloads it when dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    try:
        return builder.link(_jit(), f"library{next(_library_numbers)}")
    except RuntimeError as error:
        raise BackendError(f"cannot link the compiled code: {error}") from None
