"""The native thread pool. Workers spin briefly after a loop, and then sleep."""

from collections.abc import Callable

from ....ir import dtypes, scf
from ....ir.dtypes import I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import create
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, count_to, define, define_words
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.target import MAX_THREADS
from ...llvm.unit import ret

MIN_PARALLEL_WORK = 24_000  # cycles; below this, telling a worker costs more than it saves
_SHARES_PER_THREAD = 8  # so that a delayed thread's work can be taken over
_SPINS = 8_000  # about 0.2 ms of waiting before a worker sleeps

# The pool's state, as offsets in words. Words that different threads write are a cache line apart.
_WANTED, _STARTED = 0, 1
_BUSY = 8  # a caller is using the pool; others, and nested loops, run on their own thread
_EPOCH, _OPEN, _TASK, _CLOSURE, _ERROR, _COUNT, _SHARES, _TEAM = range(16, 24)
_ACTIVE, _FAILED = 24, 25  # workers that may be reading the job; whether a share failed
_SLEEPERS, _MUTEX, _CONDITION = 32, 40, 48
_CURSORS = 56  # for each thread, the next of its own shares
_WORDS = _CURSORS + 8 * MAX_THREADS


def emit_library() -> None:
    define_words("pool", _WORDS)
    _emit_drain()
    _emit_worker()
    _emit_parallel()
    with define("mb_set_threads", None, [I64]) as (count,):
        Pointer.to("pool")[_WANTED] = count
    with define("mb_get_threads", I64, []):
        ret(Pointer.to("pool")[_WANTED].maximum(1))
    with define("mb_after_fork", None, []):  # the workers did not come along
        for word in (_STARTED, _BUSY, _OPEN, _ACTIVE, _SLEEPERS):
            Pointer.to("pool")[word] = 0


def _pause() -> None:
    if unit.current().target.is_x86:
        bundles = ir.DenseI32ArrayAttr.get([])
        create(
            "llvm.call_intrinsic", [[], []], intrin="llvm.x86.sse2.pause", op_bundle_sizes=bundles
        )


def _spin(waiting: Callable[[], Reg], limit: Reg | int = _SPINS) -> None:
    spins = variable(0)
    with scf.while_loop(lambda: waiting() & (spins[0] < limit)):
        spins[0] += 1
        _pause()


def _emit_drain() -> None:
    """Runs a thread's own shares, which keeps its cache warm from call to call, then others'."""
    with define("drain", None, [I64], internal=True) as (thread,):
        pool, error, share = Pointer.to("pool"), stack(I64, ERROR_WORDS), stack(I64)
        team, shares, count = pool[_TEAM], pool[_SHARES], pool[_COUNT]
        with count_to(team) as turn:
            owner = (thread + unit.to_i64(turn)) % team
            cursor, stop = pool + _CURSORS + owner * 8, (owner + 1) * shares / team

            def claim() -> Reg:
                share[0] = cursor.atomic("add", 1)
                return (share[0] < stop) & (pool + _FAILED).atomic_load().eq(0)

            with scf.while_loop(claim):
                ends = [
                    n * (count / shares) + n.minimum(count % shares)
                    for n in (share[0], share[0] + 1)
                ]
                status = call(pool.follow(_TASK), [pool.follow(_CLOSURE), error, *ends], I32)
                with scf.when(status.ne(0)), scf.when((pool + _FAILED).atomic("exchange", 1).eq(0)):
                    for word in range(ERROR_WORDS):
                        pool.follow(_ERROR)[word] = error[word]


def _emit_worker() -> None:
    with define("worker", Pointer, [Pointer], internal=True) as (argument,):
        pool, thread, seen = Pointer.to("pool"), argument.address, variable(-1)

        def idle() -> Reg:
            return (pool + _EPOCH).atomic_load().eq(seen[0])

        with scf.while_loop(lambda: Reg.of(True, dtypes.BOOL)):
            _spin(idle, (thread < (pool + _WANTED).atomic_load()).select(unit.to_i64(_SPINS), 0))
            with scf.when(idle()):
                call("pthread_mutex_lock", [pool + _MUTEX], I32)
                (pool + _SLEEPERS).atomic("add", 1)
                with scf.while_loop(idle):
                    call("pthread_cond_wait", [pool + _CONDITION, pool + _MUTEX], I32)
                (pool + _SLEEPERS).atomic("add", -1)
                call("pthread_mutex_unlock", [pool + _MUTEX], I32)
            seen[0] = (pool + _EPOCH).atomic_load()
            # The caller closes the job and then waits for `active` to fall, so a late worker
            # either is waited for or sees that it is too late.
            (pool + _ACTIVE).atomic("add", 1)
            with scf.when((pool + _OPEN).atomic_load().ne(0)), scf.when(thread < pool[_TEAM]):
                call("drain", [thread])
            (pool + _ACTIVE).atomic("add", -1)
        ret(argument)


def _start_workers(team: Reg) -> None:
    pool, handle, can_start = Pointer.to("pool"), stack(I64), variable(1)
    with scf.when(pool[_STARTED].eq(0)):
        call("pthread_mutex_init", [pool + _MUTEX, Pointer.null()], I32)
        call("pthread_cond_init", [pool + _CONDITION, Pointer.null()], I32)
    # If a thread cannot be had, the others take over its shares.
    with scf.while_loop(lambda: (pool[_STARTED] < team - 1) & can_start[0].ne(0)):
        arguments = [handle, Pointer.null(), Pointer.to("worker"), Pointer.at(pool[_STARTED] + 1)]
        can_start[0] = call("pthread_create", arguments, I32).eq(0).cast(I64)
        pool[_STARTED] += can_start[0]


def _emit_parallel() -> None:
    types = [Pointer, Pointer, Pointer, I64, I64, I64]
    with define("mb_parallel", I32, types) as (task, closure, error, count, work, most):
        pool, status, has_pool = Pointer.to("pool"), variable(0, I32), variable(0)
        useful = (work / (MIN_PARALLEL_WORK // 2)).minimum(count)
        team = pool[_WANTED].minimum(most).minimum(useful)
        with scf.when(team > 1):
            has_pool[0] = (pool + _BUSY).atomic("exchange", 1) ^ 1
        with scf.when(has_pool[0].eq(0) & (count > 0)):
            status[0] = call(task, [closure, error, 0, count], I32)
        with scf.when(has_pool[0].ne(0)):
            _start_workers(team)
            shares = useful.minimum(team * _SHARES_PER_THREAD)
            shares = shares.eq(count).select(shares, shares - shares % team)
            job = {_TASK: task, _CLOSURE: closure, _ERROR: error, _COUNT: count, _SHARES: shares}
            for word, value in (job | {_TEAM: team, _FAILED: 0}).items():
                pool[word] = value
            with count_to(team) as thread:
                pool[_CURSORS + 8 * thread] = unit.to_i64(thread) * shares / team
            (pool + _OPEN).atomic("exchange", 1)
            (pool + _EPOCH).atomic("add", 1)
            with scf.when((pool + _SLEEPERS).atomic_load() > 0):
                call("pthread_mutex_lock", [pool + _MUTEX], I32)
                call("pthread_mutex_unlock", [pool + _MUTEX], I32)
                call("pthread_cond_broadcast", [pool + _CONDITION], I32)
            call("drain", [0])
            (pool + _OPEN).atomic("exchange", 0)

            def unfinished() -> Reg:
                return (pool + _ACTIVE).atomic_load().ne(0)

            _spin(unfinished)
            with scf.while_loop(unfinished):
                call("sched_yield", [], I32)
            status[0] = pool[_FAILED].cast(I32)
            (pool + _BUSY).atomic("exchange", 0)
        ret(status[0])
