"""What the protocols need of the assembly: what must come between what, and at which scope.

Only a block barrier that the source asks for counts. Triton adds its own around reductions and
some atomics, but where it does so differs between its releases.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tests.runtime.fences.assembly import ACCESSES


@dataclass
class Order:
    """Every path from a `first` step to a `last` one has the steps `between`, in that order."""

    first: Callable
    between: list
    last: Callable
    busy_waves: bool = False
    """Whether every thread takes part in the steps between, so that no wave jumps over them."""

    def __post_init__(self):
        self.on_nvidia = [step for step in self.between if step is not drain]  # PTX has none.

    def applies(self, assembly):
        return self._path(assembly, [lambda _: False]) is not None

    def breach(self, assembly):
        between = self.between if assembly.is_amd else self.on_nvidia
        if path := self._path(assembly, between):
            first, last = path
            lenient = [any_barrier if step is block_barrier else step for step in between]
            remark = "" if self._path(assembly, lenient) else ", but for one that Triton adds"
            needed = " and then ".join(step.__name__ for step in between)
            return f"no {needed} between {first} and {last}{remark}"

    def _path(self, assembly, between):
        """The ends of a path that lacks one of `between`."""
        queue = deque((step, step, 0) for step in assembly.steps if self.first(step))
        seen = set()
        while queue:
            first, here, passed = queue.popleft()
            for step in here.busy_successors if self.busy_waves else here.successors:
                if self.last(step):
                    return first, step
                count = passed + between[passed](step)
                if count < len(between) and (step, count) not in seen:
                    seen.add((step, count))
                    queue.append((first, step, count))
        return None


@dataclass
class Scope:
    """Each of these steps has one of these scopes."""

    steps: Callable
    scopes: tuple

    def applies(self, assembly):
        return any(map(self.steps, assembly.steps))

    def breach(self, assembly):
        for step in filter(self.steps, assembly.steps):
            if step.scope not in self.scopes:
                return f"{step} has too narrow a scope"


def access(step):
    """It may touch global memory. So may the code on the other side of a call."""
    leaves = step.kind == "return" and step.within("_called")
    return leaves or step.kind in (*ACCESSES, "call", "entry")


def any_barrier(step):
    return step.kind == "barrier"


def block_barrier(step):
    return step.kind == "barrier" and "debug_barrier" in step.attributes


def drain(step):
    return step.kind == "drain"


def system_release(step):
    return step.kind == "release" and step.scope == "sys"


def gpu_release(step):
    return step.kind == "release" and step.scope in ("gpu", "sys")


def system_acquire(step):
    return step.kind == "acquire" and step.scope == "sys"


def access_in(*functions, naming=None, outside=()):
    """The accesses that were inlined from all of these functions, and from none `outside`."""
    return lambda step: (
        step.kind in ACCESSES
        and step.functions.issuperset(functions)
        and not step.within(*outside)
        and (naming is None or naming in step.attributes)
    )


def released(store, release=system_release):
    """The release follows every earlier access and barrier."""
    return Order(lambda step: access(step) or any_barrier(step), [release], store)


def acquired(load):
    """The acquire follows the load's answer, and precedes every later access and barrier."""
    return Order(load, [drain, system_acquire], lambda step: access(step) or any_barrier(step))


def holds_threads(poll):
    """No thread goes on from the wait before the others have ended theirs."""
    waiting = "read_signals", "load_word", "load_packets", "keep_waiting", "_look_up"
    return Order(poll, [block_barrier], lambda step: access(step) and not step.within(*waiting))


def _poll(function):
    return access_in(function, "load_word", outside=["keep_waiting"])


# LLVM rewrites some atomics for AMD, which then bear the line that computed their address. So the
# next two are told by what they are not.
def _count(step):
    others = "draw_ticket", "load_word", "store_word", "begin", "finish"
    is_ticket = {"sc0", "glc"} & {*step.text.split()}  # It asks for the old value.
    is_nameless = not step.within(*others) and not is_ticket
    return step.kind == "atomic" and (step.within("count_done") or is_nameless)


def _channel_return(step):
    """An atomic on a channel's state that no work follows, as it does those that claim one."""
    is_own = step.within("begin", "finish") and not step.within("barrier", "_report")
    return step.kind == "atomic" and is_own and not any(map(_work, step.later()))


def _work(step):
    return step.kind in ACCESSES and not step.within("begin", "finish")


def _write_after_failing(step):
    return _verdict(step) or _poison(step)


def _reported_signal(step):
    """On AMD, an `atomic_or` is a loop that starts with a plain load."""
    return step.kind == "load" and step.within("_report") and "atomic_or" not in step.attributes


def _publishes(step):
    return _signal(step) or _announcement(step) or _verdict(step)


def _shared(step):
    return step.kind == "shared"


def _shared_in_callee(step):
    return _shared(step) and step.within("_called")


_signal = access_in("barrier", "send_signal")
_announcement = access_in("announce")
_poison = access_in("_poison_results")
_verdict = access_in("_report", "store_word", naming="VERDICT")

WRITE_BACK = "release: the write-back of the L2 ends before the store begins"
FRESH_SIGNAL = "fault: the peer's signal is read afresh for the report"

RULES = {
    WRITE_BACK: Order(any_barrier, [system_release, drain], _publishes),
    "barrier: all threads' accesses precede the signal": Order(
        access, [drain, block_barrier], _signal
    ),
    "barrier: the signal is a release": released(_signal),
    "barrier: the poll is an acquire": acquired(_poll("barrier")),
    "barrier: all threads wait for the poll": holds_threads(_poll("barrier")),
    "ranks: the announcement is a release": released(_announcement),
    "ranks: the poll is an acquire": acquired(_poll("await_ranks")),
    "ranks: all threads wait for the poll": holds_threads(_poll("await_ranks")),
    "counters: all threads' accesses precede the count": Order(
        access, [drain, block_barrier], _count
    ),
    "counters: the count is a release": released(_count, gpu_release),
    "counters: the write-back ends before the count": Order(
        any_barrier, [gpu_release, drain], _count
    ),
    "counters: the poll is an acquire": acquired(_poll("await_count")),
    "counters: all threads wait for the poll": holds_threads(_poll("await_count")),
    "counters: they reach the whole GPU": Scope(
        lambda step: _count(step) or access_in("draw_ticket")(step), ("gpu", "sys")
    ),
    "packets: all threads have theirs before the next round": holds_threads(
        access_in("load_packets")
    ),
    "packets: they are stored at system scope": Scope(access_in("store_packets"), ("sys",)),
    "packets: they are loaded at system scope": Scope(access_in("load_packets"), ("sys",)),
    "words: they are at system scope": Scope(
        lambda step: step.kind in ACCESSES and step.within("load_word", "store_word"), ("sys",)
    ),
    "status page: a peer's closing is acquired before the last look at its signal": acquired(
        access_in("_read_status", naming="CLOSED")
    ),
    "channel: its state is at system scope": Scope(
        lambda step: step.kind == "atomic" and step.within("begin", "finish"), ("sys",)
    ),
    "channel: all threads' accesses precede its return": Order(
        _work, [block_barrier], _channel_return
    ),
    "fault: a fence parts the withdrawal from later writes": Order(
        access_in("withdraw_signal"),
        [system_release, drain, system_acquire],
        _write_after_failing,
        busy_waves=True,
    ),
    FRESH_SIGNAL: Scope(_reported_signal, ("sys",)),
    "fault: all threads' record precedes the verdict": Order(access, [block_barrier], _verdict),
    "fault: the verdict is a release": released(_verdict),
    "fault: all threads' results precede the NaNs": Order(_work, [block_barrier], _poison),
    "call: the caller has left shared memory before the callee uses it": Order(
        lambda step: step.kind == "entry", [block_barrier], _shared
    ),
    "call: the callee has left shared memory before it returns": Order(
        _shared_in_callee, [block_barrier], lambda step: step.kind == "return"
    ),
    "dispatch: all threads' routes are written before they are read": Order(
        access_in("_read_label"), [block_barrier], access_in("_place")
    ),
    "packing: all threads' ends of the experts' rows are written before they are read": Order(
        access_in("_store_ends"), [block_barrier], access_in("_read_label")
    ),
}


def breaches(assembly):
    """The rules that do not hold, each with a place where it fails."""
    return {name: found for name, rule in RULES.items() if (found := rule.breach(assembly))}


def unused(assembly, groups):
    """The rules of these groups that find nothing to check."""
    wanted = {name: rule for name, rule in RULES.items() if name.split(":")[0] in groups}
    assert {name.split(":")[0] for name in wanted} == set(groups)
    return [name for name, rule in wanted.items() if not rule.applies(assembly)]
