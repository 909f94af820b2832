"""The parts of the C library that we call."""

import ctypes
from errno import EFAULT
from typing import Annotated

from .assumptions import assumption
from .foreign import external
from .functions import helper
from .structs import Int32, Struct, at, local, size_of

calloc = external("calloc")
clock_gettime = external("clock_gettime", returns_int=True)
dlopen = external("dlopen")
dlsym = external("dlsym")
errno_location = external("__errno_location")
free = external("free")
madvise = external("madvise", returns_int=True)
malloc = external("malloc")
memcmp = external("memcmp", returns_int=True)
memmove = external("memmove")
mincore = external("mincore", returns_int=True)
memset = external("memset")
nanosleep = external("nanosleep", returns_int=True)
pthread_create = external("pthread_create", returns_int=True)
pthread_detach = external("pthread_detach", returns_int=True)
pthread_getspecific = external("pthread_getspecific")
pthread_key_create = external("pthread_key_create", returns_int=True)
pthread_mutex_init = external("pthread_mutex_init", returns_int=True)
pthread_mutex_lock = external("pthread_mutex_lock", returns_int=True)
pthread_mutex_trylock = external("pthread_mutex_trylock", returns_int=True)
pthread_mutex_unlock = external("pthread_mutex_unlock", returns_int=True)
pthread_self = external("pthread_self")
pthread_setaffinity_np = external("pthread_setaffinity_np", returns_int=True)
pthread_setname_np = external("pthread_setname_np", returns_int=True)
pthread_setspecific = external("pthread_setspecific", returns_int=True)
realloc = external("realloc")
sched_getcpu = external("sched_getcpu", returns_int=True)
sem_init = external("sem_init", returns_int=True)
sem_post = external("sem_post", returns_int=True)
sem_timedwait = external("sem_timedwait", returns_int=True)
sem_trywait = external("sem_trywait", returns_int=True)
sem_wait = external("sem_wait", returns_int=True)
setitimer = external("setitimer", returns_int=True)
snprintf = external("snprintf", returns_int=True, fixed=3)
strlen = external("strlen")

CLOCK_REALTIME, CLOCK_MONOTONIC = 0, 1
SECOND_NS = 1_000_000_000
PAGE_BYTES = 4096  # or a multiple
MADV_HUGEPAGE, _HUGE_BYTES = 14, 4 << 20


@helper
def allocate_working_memory(nbytes: int) -> int:
    """`malloc`, for memory that is about to be filled. Huge pages spare a large piece most of its faults."""
    address = malloc(nbytes)
    if address and nbytes >= _HUGE_BYTES:
        madvise(address & -PAGE_BYTES, nbytes, MADV_HUGEPAGE)
    return address


class Mutex(Struct):
    """Room for a pthread_mutex_t. All zeros is an unlocked one."""

    opaque: Annotated[list[int], 8]


class Semaphore(Struct):
    opaque: Annotated[list[int], 4]


@assumption("a pthread mutex starts as at most 64 zero bytes, and a semaphore fits in 32")
def _locks_fit() -> bool:
    filler = b"\xff" * 256
    mutex, semaphore = ctypes.create_string_buffer(filler, 256), ctypes.create_string_buffer(filler, 256)
    pthread_mutex_init(ctypes.addressof(mutex), 0)
    sem_init(ctypes.addressof(semaphore), 0, 0)
    mutex_bytes, semaphore_bytes = mutex.raw.rstrip(b"\xff"), semaphore.raw.rstrip(b"\xff")
    return (
        not any(mutex_bytes)
        and len(mutex_bytes) <= size_of(Mutex)
        and len(semaphore_bytes) <= size_of(Semaphore)
    )


class Timespec(Struct):
    seconds: int
    nanoseconds: int


@helper
def set_timespec(time: Timespec, nanoseconds: int) -> None:
    time.seconds, time.nanoseconds = nanoseconds // SECOND_NS, nanoseconds % SECOND_NS


@helper
def clock_ns(clock: int) -> int:
    now = local(Timespec)
    clock_gettime(clock, now)
    return now.seconds * SECOND_NS + now.nanoseconds


class _Errno(Struct):
    value: Int32


@helper
def is_unreadable(address: int) -> bool:
    """Whether reading this byte would crash.

    The system reads the new setting before it notices that there is no such timer. `process_vm_readv` would
    be slower, and refuse memory that a driver has mapped.
    """
    if address < PAGE_BYTES:
        return True
    errno = at(_Errno, errno_location())
    return setitimer(-1, address & -32, 0) != 0 and errno.value == EFAULT
