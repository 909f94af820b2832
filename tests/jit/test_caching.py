"""Users' `cache=True` functions, in a new process and after an upgrade of offload."""

import ctypes

from llvmlite import binding

from offload.interop.operand import Operand
from offload.jit import values
from offload.native import links

USER = """
import sys, numba, numpy as np, offload

@numba.njit(cache=True)
def shift(dst, src):
    offload.copy(dst[1:], src[:-1], casting="same_kind")

@numba.njit(cache=True, parallel=True)
def everything(queue, plan, there, src):
    for row in numba.prange(len(src)):
        shift(there[row], src[row])
    there[:, 0] = 9
    for column in range(1, 3):
        event = queue.copy(there[0, column], src[1, column : column + 1].reshape(()), casting="unsafe")
    event.wait()
    plan()
    return there.T

if sys.argv[1] == "upgraded":
    offload.jit.linking.VALUES_VERSION += 1
    offload.jit.linking._ENTRIES = None
src, back = np.arange(6.0).reshape(2, 3), np.zeros((2, 3), "f4")
there = offload.empty((2, 3), "f4", device=0)
print(everything(offload.Queue(0), offload.plan([(back, there)]), there, src).shape, back.tolist())
try:
    shift(back[0], src[0, :0])
except ValueError as error:
    print(str(error)[:22])
print(len(everything.stats.cache_hits))
"""


def test_they_run_from_the_cache_and_through_python_once_the_values_have_changed(run_python, tmp_path):
    (tmp_path / "user.py").write_text(USER)
    for turn, hits in ("first", "0"), ("again", "1"), ("upgraded", "1"):
        output = run_python(
            None, tmp_path / "user.py", turn, OFFLOAD_HOST_DEVICES="1", CUDA_VISIBLE_DEVICES=""
        )
        assert output.splitlines() == [
            "(3, 2) [[9.0, 4.0, 5.0], [9.0, 3.0, 4.0]]",
            "copy: cannot broadcast",
            hits,
        ]


def test_what_they_hold_is_as_it_was():
    assert binding.address_of_symbol("offload.native.links._Gateway")
    outcomes = links.FAILED, links.DONE, links.DECLINED, links.RAISED, links.ABANDONED
    assert (outcomes, links.Link.entry.offset) == ((0, 1, 2, 3, 4), 0)
    assert (links.PASSES_ON, links.DROPS, links.CATCHES) == (0, 1, 2)
    assert Operand._fields[:7] == (
        "address",
        "shape",
        "strides",
        "itemsize",
        "device",
        "stream",
        "is_writable",
    )
    assert (values.VALUES_VERSION, ctypes.sizeof(values.Value), list(values.Value.field_types)) == (
        1,
        88,
        [
            "rank",
            "address",
            "itemsize",
            "is_signed",
            "device",
            "stream",
            "is_writable",
            "is_bare",
            "meminfo",
            "shape",
            "strides",
        ],
    )
