"""The parts of the C library that we call."""

from typing import Annotated

from .functions import external, helper
from .structs import Struct, local

calloc = external("calloc")
clock_gettime = external("clock_gettime", returns_int=True)
free = external("free")
malloc = external("malloc")
memcmp = external("memcmp", returns_int=True)
memmove = external("memmove")
memset = external("memset")
pthread_create = external("pthread_create", returns_int=True)
pthread_getspecific = external("pthread_getspecific")
pthread_key_create = external("pthread_key_create", returns_int=True)
pthread_mutex_lock = external("pthread_mutex_lock", returns_int=True)
pthread_mutex_unlock = external("pthread_mutex_unlock", returns_int=True)
pthread_setspecific = external("pthread_setspecific", returns_int=True)
realloc = external("realloc")
sched_yield = external("sched_yield", returns_int=True)
sem_init = external("sem_init", returns_int=True)
sem_post = external("sem_post", returns_int=True)
sem_wait = external("sem_wait", returns_int=True)
snprintf = external("snprintf", returns_int=True, fixed=3)

_CLOCK_MONOTONIC = 1


class Mutex(Struct):
    """Room for a pthread_mutex_t. All zeros is an unlocked one."""

    opaque: Annotated[list[int], 8]


class Semaphore(Struct):
    opaque: Annotated[list[int], 4]


class _Timespec(Struct):
    seconds: int
    nanoseconds: int


@helper
def monotonic_ns() -> int:
    now = local(_Timespec)
    clock_gettime(_CLOCK_MONOTONIC, now)
    return now.seconds * 1_000_000_000 + now.nanoseconds
