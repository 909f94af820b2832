"""The parts of the C library that we call."""

from typing import Annotated

from .functions import address_of, external, helper
from .structs import Struct, Word, local

calloc = external("calloc")
clock_gettime = external("clock_gettime", returns_int=True)
free = external("free")
getpid = external("getpid", returns_int=True)
malloc = external("malloc")
memcmp = external("memcmp", returns_int=True)
memmove = external("memmove")
memset = external("memset")
process_vm_readv = external("process_vm_readv")
pthread_create = external("pthread_create", returns_int=True)
pthread_getspecific = external("pthread_getspecific")
pthread_join = external("pthread_join", returns_int=True)
pthread_key_create = external("pthread_key_create", returns_int=True)
pthread_mutex_lock = external("pthread_mutex_lock", returns_int=True)
pthread_mutex_unlock = external("pthread_mutex_unlock", returns_int=True)
pthread_setspecific = external("pthread_setspecific", returns_int=True)
realloc = external("realloc")
sched_yield = external("sched_yield", returns_int=True)
sem_init = external("sem_init", returns_int=True)
sem_post = external("sem_post", returns_int=True)
sem_timedwait = external("sem_timedwait", returns_int=True)
sem_trywait = external("sem_trywait", returns_int=True)
sem_wait = external("sem_wait", returns_int=True)
snprintf = external("snprintf", returns_int=True, fixed=3)

CLOCK_REALTIME, CLOCK_MONOTONIC = 0, 1
SECOND_NS = 1_000_000_000


class Mutex(Struct):
    """Room for a pthread_mutex_t. All zeros is an unlocked one."""

    opaque: Annotated[list[int], 8]


class Semaphore(Struct):
    opaque: Annotated[list[int], 4]


class Timespec(Struct):
    seconds: int
    nanoseconds: int


@helper
def clock_ns(clock: int) -> int:
    now = local(Timespec)
    clock_gettime(clock, now)
    return now.seconds * SECOND_NS + now.nanoseconds


class _Range(Struct):
    start: int
    nbytes: int


class _Ranges(Struct):
    each: Annotated[list[_Range], 3]


@helper
def is_unreadable(one: int, other: int) -> bool:
    """Whether reading one of two bytes would crash. False where the system will not say."""
    sink, into, ranges = local(Word), local(_Range), local(_Ranges).each
    into.start, into.nbytes = address_of(sink), 3
    # The first is always readable, which tells a bad address from a forbidden call.
    ranges[0].start, ranges[1].start, ranges[2].start = address_of(into), one, other
    ranges[0].nbytes = ranges[1].nbytes = ranges[2].nbytes = 1
    return 0 < process_vm_readv(getpid(), into, 1, ranges[0], 3, 0) < 3
