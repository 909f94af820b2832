"""`offload.testing`'s mirrored memory, in the places that `machine` names."""

from machine import PLACES

from offload.testing import mirrors
from offload.testing.mirrors import random_dtype, random_layout, random_shape

__all__ = ["random_dtype", "random_layout", "random_shape"]


def Mirrored(place, *arguments):
    return mirrors.Mirrored(PLACES[place], *arguments)


def mirrored_array(place, *arguments):
    return mirrors.mirrored_array(PLACES[place], *arguments)


def random_views(rng, place, *arguments, **options):
    return mirrors.random_views(rng, PLACES[place], *arguments, **options)


def check_random_copies(seed, dst_place, src_place, **amounts):
    mirrors.check_random_copies(seed, PLACES[dst_place], PLACES[src_place], **amounts)
