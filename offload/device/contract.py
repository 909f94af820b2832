"""What a plugin provides, in three parts.

`Plugin`         Required: count the devices, allocate, free and copy.
`MemoryManager`  Optional, for a plugin whose driver knows what each address is.
`StreamManager`  Optional, for devices that run work in streams.

Each part has Python methods for set-up, and a table of compiled functions for the copy path, which runs
without the GIL. A plugin sees its own ordinals, with -1 for the host, and never needs a device number.
"""

import abc

from ..native import Struct, Word, helper
from ..transfer.blocks import Block

API_VERSION = 1  # of the four methods that a plugin in plain Python has

# What a compiled operation returns. FAILED is 0 because that is what compiled code gets from a function that
# broke down. Before it returns FAILED, the plugin says why with `errors.fail`.
FAILED = 0
DONE = 1
DECLINED = 2

# What `find_owner` returns in place of an ordinal.
ELSEWHERE = -2  # the address is not in any memory that the plugin knows
UNANSWERED = -3  # the plugin failed, and has said why

# The kinds of memory that a MemoryManager allocates.
DEVICE_MEMORY, MANAGED_MEMORY, PINNED_MEMORY = range(3)

DLPACK_CPU = 1
DLPACK_CUDA = 2


class ExecutionPolicy(Struct):
    """When and how a batch is copied. Blocking and queued work differ in nothing else."""

    # This policy is a Task, which keeps the batch, to be copied later under a policy of the scheduler's. Only
    # `dispatch/submission.py` acts on that; the executor and the plugins never see such a policy.
    is_deferred: bool
    # A queue has already ordered this copy after the work that it depends on. So it must not wait for the
    # default stream, and since the caller's kernels may be running, it should leave them room.
    is_queued: bool
    # If true, the copy is complete on return. If false, it is only started, on `stream` of `device`, and
    # whatever cannot be started without a wait is declined.
    may_wait: bool
    device: int
    stream: int
    # Declining would make the caller wait, so any route that stays on the stream is better, even a slow one.
    prefers_stream: bool
    # That stream is being captured in a graph. The work runs at each replay, so it must rely on no memory of
    # ours, and on no host thread.
    is_captured: bool
    # This is an upload that may wait, but it must follow the work on `stream`, and may leave its own last
    # transfers running there. So the next upload's packing overlaps them.
    ends_on_stream: bool
    # A blocking call fails rather than being recorded in a graph, since its memory will not last.
    refuses_capture: bool
    # If it is not 0, the address of a function (policy, builder) that gets a lone Block instead of the
    # dispatcher. No other field need be set then.
    divert: int


@helper
def stays_on_stream(policy: ExecutionPolicy) -> bool:
    """Whether the copy goes on `policy.stream`, and may still be running there on return."""
    return not policy.may_wait or policy.ends_on_stream != 0


class MemoryOperations(Struct):
    """The compiled side of a MemoryManager."""

    # (regions, count, ordinal): fail unless each Region lies where it says, and set its `kind` and
    # `continues`. The device `ordinal` will touch them; HOST asks only whether host addresses are really
    # the host's.
    validate: int
    # (address): its device's ordinal, HOST for pinned memory, ELSEWHERE or UNANSWERED.
    find_owner: int
    # (ordinal): fail if the device has been reset since it was opened, which frees all of its memory.
    check_device: int
    # (ordinal): return when the work that is on any stream of that device, or for HOST of every device, has
    # finished. It must neither hold up other threads nor spoil a graph capture.
    wait_for_all_work: int
    prepare_to_wait: int  # (): the program seems quiet, so this is the time to get what later waits will need
    # (address, ordinal, kind): give back a result of `allocate_into`. It may wait for all work on the device,
    # and hold up other threads meanwhile.
    free: int


class StreamIdentity(Struct):
    ordinal: int  # ELSEWHERE for a handle that every device has
    # On its device, no other stream ever has this number, whereas a handle can be reused. 0 if it is unknown.
    serial: int


class StreamOperations(Struct):
    """The compiled side of a StreamManager. Stream 0 is a device's default one."""

    identify: int  # (result, stream): fill in a StreamIdentity
    find_capture: int  # (result, ordinal, stream): a number for the graph capture that it is in, or 0
    # (block, policy), for a captured policy: `Operations.copy` for a Block that may overlap its source.
    copy_via_temporary: int
    query_stream: int  # (ordinal, stream, may_wait): DONE once the stream's work is, and DECLINED before
    record_event: int  # (result, ordinal, stream): make an event for the work that the stream has now
    wait_for_event: int  # (event, ordinal, stream): make the stream's later work wait for the event
    query_event: int  # (event, ordinal, may_wait): DONE once the event's work is, and DECLINED before
    release_event: int  # (event, ordinal), under the rules of `Plugin.free`
    # (selection, ordinal), once the copy that took its `report` is over: fail if that skipped an entry.
    close_report: int


class Operations(Struct):
    """The addresses of a plugin's compiled functions. Those of a part that it lacks are all 0."""

    # (blocks, count, policy), in place of `Plugin.copy`. The blocks are normalised, validated, not empty and
    # independent. They are all between the same two devices; or, if the policy allows no wait, in any mix of
    # its device and the host. It may decline at any point, since the fallback writes the same bytes again.
    # Only under a captured policy can both sides of a block be the host's. Only a StreamManager gets unread
    # blocks. It declines if a blocking call's index is bad, and otherwise skips the entries out of range.
    copy: int
    memory: MemoryOperations
    streams: StreamOperations


class Plugin(abc.ABC):
    """A family of devices. In plain Python it needs `device_count`, `allocate`, `free` and `copy`.

    A method fails by raising, and may be called from several threads at once. `device_name` is optional.
    The other members are for offload's own plugins, and change without notice.
    """

    name = ""  # by default the entry point's, or else the class's
    api_version = API_VERSION  # state the one that you wrote for, to be refused by a release with another
    capabilities: frozenset[str] = frozenset()  # of "strided", "batch", "fill", "managed", "pinned"
    dlpack_device_type: int | None = None  # None: addresses are opaque, and each device has its own

    @abc.abstractmethod
    def device_count(self) -> int:
        """Raise to say why there are none."""

    @abc.abstractmethod
    def allocate(self, ordinal: int, nbytes: int) -> int:
        """The address, from 1 to below 2**62, of `nbytes` new bytes; at least one. `free` gives them back."""

    @abc.abstractmethod
    def free(self, ordinal: int, address: int) -> None:
        """The garbage collector may call it on any thread at any time, so it must take no lock."""

    def copy(self, dst_ordinal: int, dst: int, src_ordinal: int, src: int, nbytes: int) -> object:
        """Copy adjacent bytes, and return when they have arrived. Return NotImplemented to decline."""
        return NotImplemented

    def device_name(self, ordinal: int) -> str:
        return f"{self.name} device {ordinal}"

    def open(self, ordinal: int) -> Operations:
        """It is called before a device's first allocation or copy, and again in a forked child."""
        return Operations()

    def explain_route(self, block: Block) -> tuple[str | None, str]:
        """The name of the route that `Operations.copy` would take, or None if it would decline; and why."""
        return None, "the plugin has only a flat copy"


class MemoryManager(abc.ABC):
    """The part for a plugin that can validate addresses itself, and has managed and pinned memory.

    For any other plugin, the dispatcher keeps a table of its allocations and validates against that.
    """

    @abc.abstractmethod
    def allocate_into(self, address: Word, ordinal: int, nbytes: int, kind: int) -> None:
        """Allocate memory of one kind. The address is stored at once, so that Ctrl-C cannot lose it."""

    @abc.abstractmethod
    def owner(self, address: int) -> int | None:
        """The ordinal of the device that another library's address belongs to."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Give back the idle device memory that the plugin keeps for its own use."""

    @abc.abstractmethod
    def pin(self, ordinal: int, address: int, nbytes: int, is_writable: bool) -> bool:
        """Page-lock exactly these bytes of host memory. False means that some of them already are."""

    @abc.abstractmethod
    def unpin(self, ordinal: int, address: int) -> None:
        """Undo the `pin` that starts there. It may wait, as `MemoryOperations.free` does."""

    @abc.abstractmethod
    def reachable_end(self, address: int) -> int:
        """The address after the pinned or managed range that holds this one; 0 for ordinary memory."""

    @abc.abstractmethod
    def host_memory_probe(self) -> int:
        """The address of a compiled function that works before any device is open; 0 if there is no driver.

        It takes a Span of host memory. It gives the ordinal of the device that this thread would use on that
        memory, or ELSEWHERE if no device can reach it.
        """


class StreamManager(abc.ABC):
    """The part that lets a queue start copies on a stream, and order them by events."""

    @abc.abstractmethod
    def prepare_for_queues(self, ordinal: int) -> None:
        """Do the set-up that would otherwise make a submission wait."""

    @abc.abstractmethod
    def create_stream(self, ordinal: int) -> int:
        """A new stream's handle. It lasts until the process ends."""

    @abc.abstractmethod
    def stream_owner(self, stream: int) -> int:
        """`StreamIdentity.ordinal`, or UNANSWERED. It needs no open device."""
