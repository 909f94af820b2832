"""What a plugin provides. It sees its own ordinals, with -1 for the host, and never a device number."""

import abc

from ..native import Struct, Text, helper
from .transfer import Transfer

API_VERSION = 1  # of the four methods that a plugin in plain Python has

# What an operation returns. FAILED is 0 because that is what compiled code gets from a function that
# broke down; the plugin first says why, with `errors.fail`.
FAILED = 0
DONE = 1
DECLINED = 2

ELSEWHERE = -2  # in place of an ordinal: the memory is none of this plugin's business
UNANSWERED = -3  # likewise: the plugin failed, and has said why

DLPACK_CPU = 1
DLPACK_CUDA = 2


class StreamOperations(Struct):
    """All or none, for a plugin whose devices run work in streams. Stream 0 is a device's default one.

    A mark is a handle for the work that a stream had at one moment.
    """

    admit: int  # (ordinal, stream): refuse a caller's stream that cannot be used now
    wait: int  # (ordinal, stream): return when the stream has finished its work
    enqueue: int  # (transfers, count, stream, insists): start copies there, or decline if that needs a wait
    mark: int  # (result, ordinal, stream): make a mark
    follow: int  # (mark, ordinal, stream): make the stream wait for a mark
    reach: int  # (mark, ordinal, may_wait): done once the mark's work is, and declined before
    unmark: int  # (mark, ordinal), under the rules of `Plugin.free`


class Operations(Struct):
    """The addresses of a plugin's compiled functions; 0 leaves one to the dispatcher's generic code.

    Transfers come normalised, checked, not empty and free of overlap. A copy returns when `dst` is
    complete. It may decline at any point, since the fallback writes the same bytes again.
    """

    check: int  # (transfer): refuse memory that the device does not own, and choose a route
    copy_flat: int  # (transfer) of one row; without it, `Plugin.copy` is called
    copy_strided: int  # (transfer) of any shape
    copy_batch: int  # (transfers, count) between the same two devices
    fill: int  # (transfer) for which `repeats_pattern` holds
    locate: int  # (address): its device's ordinal, HOST for pinned memory, ELSEWHERE or UNANSWERED
    streams: StreamOperations


class Plugin(abc.ABC):
    """A family of devices. In plain Python it needs `device_count`, `allocate`, `free` and `copy`.

    A method fails by raising, and may be called from several threads at once. `device_name` is optional.
    The other methods are for offload's own plugins, and change without notice.
    """

    name = ""  # by default the entry point's, or else the class's
    api_version = API_VERSION  # state the one that you wrote for, to be refused by a release with another
    capabilities: frozenset[str] = frozenset()  # of "strided", "batch", "fill", "managed", "pinned"
    dlpack_device_type: int | None = None  # None: addresses are opaque, and each device has its own
    has_own_check = False  # it gives `Operations.check`, so the dispatcher need not track its memory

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

    def open(self, ordinal: int) -> Operations:
        """It is called before a device's first allocation or copy, and again in a forked child."""
        return Operations()

    def drain(self, ordinal: int) -> bool:
        """Wait for all work on the device, under `free`'s rules. True lets dropped arrays' memory be reused.

        Only for a plugin with its own check. One with streams returns False only after `errors.fail`.
        """
        return False

    def device_name(self, ordinal: int) -> str:
        return f"{self.name} device {ordinal}"

    def owner(self, address: int) -> int | None:
        """The ordinal of the device that another library's address belongs to."""
        return None

    def allocate_managed(self, ordinal: int, nbytes: int) -> int:
        """Memory that the host can use too, which `free` gives back."""
        return self.allocate(ordinal, nbytes)

    def allocate_pinned(self, ordinal: int, nbytes: int) -> int:
        """With the "pinned" capability: host memory in devices' reach, which `free_pinned` gives back."""
        raise TypeError(f"the {self.name} plugin has no pinned memory")

    def free_pinned(self, ordinal: int, address: int) -> None:
        raise TypeError(f"the {self.name} plugin has no pinned memory")

    def prepare_for_queues(self, ordinal: int) -> None:
        """With `StreamOperations`: the set-up that would otherwise make a submission wait."""
        raise TypeError(f"the {self.name} plugin has no streams")

    def create_stream(self, ordinal: int) -> int:
        """A new stream's handle, which `destroy_stream` gives back."""
        raise TypeError(f"the {self.name} plugin has no streams")

    def destroy_stream(self, ordinal: int, stream: int) -> None:
        """Under `free`'s rules."""
        raise TypeError(f"the {self.name} plugin has no streams")

    def stream_owner(self, stream: int) -> int | None:
        """The ordinal that a caller's stream belongs to; None for a handle that every device has."""
        raise TypeError(f"the {self.name} plugin has no streams")


@helper
def note_route(transfer: Transfer, name: Text, reason: Text) -> None:
    """Say, for `explain`, how a checked Transfer will be copied."""
    transfer.route = name
    transfer.reason = reason
