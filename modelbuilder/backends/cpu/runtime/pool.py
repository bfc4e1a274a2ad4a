"""The native thread pool. Workers spin briefly after a loop, and then sleep.

Every atomic access is sequentially consistent, which is what makes the plain ones safe on Arm. The
job is written before `_OPEN` is set and read after it is seen; results are written before `_ACTIVE`
falls and read after it is seen at 0. `_OPEN` with `_ACTIVE`, and `_EPOCH` with `_SLEEPERS`, are
each written by one side before it reads the other's, so at least one side sees the other.
"""

from collections.abc import Callable

from ....ir import dtypes, scf
from ....ir.dtypes import I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import create
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, count_to, define, define_words
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.polls import POLL
from ...llvm.target import MAX_THREADS
from ...llvm.unit import ret

MIN_PARALLEL_WORK = 24_000  # cycles; below this, telling a worker costs more than it saves
_SHARES_PER_THREAD = 8  # so that a delayed thread's work can be taken over
_SPINS = 8_000  # about 0.2 ms of waiting before a worker sleeps
_STACK_BYTES = 8 * 2**20  # Linux's usual size. macOS gives a thread 512 KiB, too few for LAPACK.
_ALL = 2**62  # a rank above that of any share

# The pool's state, as offsets in words. Words that different threads write are a cache line apart.
_WANTED, _STARTED, _ON_POLL = 0, 1, 2
_BUSY = 8  # a caller is using the pool; others, and nested loops, run on their own thread
_EPOCH, _OPEN, _TASK, _CLOSURE, _ERROR, _COUNT, _SHARES, _TEAM = range(16, 24)
_ACTIVE = 24  # workers that may be reading the job
# Earlier shares rank higher. Failing stops those of a lower rank, so the error that is left is the
# one that a single thread would have met.
_FAILED, _FAILING = 32, 33  # the highest rank that failed, or 0; and a lock for changing that
_SLEEPERS, _MUTEX, _CONDITION = 40, 48, 56
_LINES = 64  # then each thread of the team has a line:
_CURSOR, _THREAD, _RANK = range(3)  # the next of its own shares; who it is; the share it is in
_WORDS = _LINES + 8 * MAX_THREADS


def emit_library() -> None:
    define_words("pool", _WORDS)
    _emit_drain()
    _emit_worker()
    _emit_poll()
    _emit_parallel()
    with define("mb_on_poll", None, [Pointer]) as (function,):
        Pointer.to("pool")[_ON_POLL] = function
    with define("mb_set_threads", None, [I64]) as (count,):
        Pointer.to("pool")[_WANTED] = count
    with define("mb_get_threads", I64, []):
        ret(Pointer.to("pool")[_WANTED].maximum(1))
    with define("mb_after_fork", None, []):  # the workers did not come along
        for word in (_STARTED, _BUSY, _OPEN, _ACTIVE, _FAILED, _FAILING, _SLEEPERS):
            Pointer.to("pool")[word] = 0


def _pause() -> None:
    if unit.current().target.is_x86:
        name, operands = "llvm.x86.sse2.pause", []
    else:  # Arm's `yield` takes no time at all
        name, operands = "llvm.aarch64.isb", [Reg.of(15, I32).value]
    bundles = ir.DenseI32ArrayAttr.get([])
    create("llvm.call_intrinsic", [operands, []], intrin=name, op_bundle_sizes=bundles)


def _line(thread: Reg) -> Pointer:
    return Pointer.to("pool") + _LINES + thread * 8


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
        own = _line(thread)
        (own + _THREAD).atomic("exchange", call("pthread_self", [], I64))
        with count_to(team) as turn:
            owner = (thread + unit.to_i64(turn)) % team
            cursor, stop = _line(owner) + _CURSOR, (owner + 1) * shares / team

            def claim() -> Reg:
                share[0] = cursor.atomic("add", 1)
                own[_RANK] = shares - share[0]
                return (share[0] < stop) & (own[_RANK] > (pool + _FAILED).atomic_load())

            with scf.while_loop(claim):
                ends = [
                    n * (count / shares) + n.minimum(count % shares)
                    for n in (share[0], share[0] + 1)
                ]
                status = call(pool.follow(_TASK), [pool.follow(_CLOSURE), error, *ends], I32)
                with scf.when(status.ne(0)):
                    _record_failure(own[_RANK], error)
        (own + _THREAD).atomic("exchange", 0)


def _record_failure(rank: Reg, error: Pointer) -> None:
    pool = Pointer.to("pool")
    with scf.while_loop(lambda: (pool + _FAILING).atomic("exchange", 1).ne(0)):
        _pause()
    with scf.when(rank > (pool + _FAILED).atomic_load()):
        (pool + _FAILED).atomic("exchange", rank)
        for word in range(ERROR_WORDS):
            pool.follow(_ERROR)[word] = error[word]
    (pool + _FAILING).atomic("exchange", 0)


def _emit_poll() -> None:
    """Whether to stop: because `mb_on_poll`'s function says so, or an earlier share has failed."""
    with define(POLL, I32, []):
        pool, stops = Pointer.to("pool"), variable(0, I32)
        with scf.when(pool[_ON_POLL].ne(0)):
            stops[0] = call(pool.follow(_ON_POLL), [], I32)
        failed = (pool + _FAILED).atomic_load()
        with scf.when(failed.ne(0)), count_to(pool[_TEAM]) as thread:
            line = _line(unit.to_i64(thread))
            with scf.when((line + _THREAD).atomic_load().eq(call("pthread_self", [], I64))):
                stops[0] |= (line[_RANK] < failed).cast(I32)
        ret(stops[0])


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
    pool, handle, traits, can_start = Pointer.to("pool"), stack(I64), stack(I64, 16), variable(1)
    with scf.when(pool[_STARTED].eq(0)):
        call("pthread_mutex_init", [pool + _MUTEX, Pointer.null()], I32)
        call("pthread_cond_init", [pool + _CONDITION, Pointer.null()], I32)
    # If a thread cannot be had, the others take over its shares.
    with scf.while_loop(lambda: (pool[_STARTED] < team - 1) & can_start[0].ne(0)):
        call("pthread_attr_init", [traits], I32)
        call("pthread_attr_setstacksize", [traits, _STACK_BYTES], I32)
        arguments = [handle, traits, Pointer.to("worker"), Pointer.at(pool[_STARTED] + 1)]
        can_start[0] = call("pthread_create", arguments, I32).eq(0).cast(I64)
        call("pthread_attr_destroy", [traits], I32)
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
            for word, value in (job | {_TEAM: team}).items():
                pool[word] = value
            with count_to(team) as thread:
                line = _line(unit.to_i64(thread))
                line[_CURSOR], line[_THREAD] = unit.to_i64(thread) * shares / team, 0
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
                with scf.when(call(POLL, [], I32).ne(0)):
                    (pool + _FAILED).atomic("exchange", _ALL)
                call("sched_yield", [], I32)
            with scf.when(pool[_FAILED].ne(0)):
                status[0] = 1
                (pool + _FAILED).atomic("exchange", 0)
            (pool + _BUSY).atomic("exchange", 0)
        ret(status[0])
