"""Comparing a compiled function with the Python that it was made from."""

import contextlib
import sys

import numpy as np

import offload


def outcome_of(function, *arguments):
    """The type and the message of its exception, or None and its result."""
    try:
        return None, function(*arguments)
    except Exception as error:
        return type(error), str(error)


def _contents(arrays):
    return [offload.to_host(array) for array in arrays]


def agree(compiled, *arguments):
    """Both must give one outcome, which is returned, and leave the same bytes in the arrays."""
    arrays = [each for each in arguments if isinstance(each, offload.DeviceArray | np.ndarray)]
    arrays = [each for each in arrays if not isinstance(each, np.ndarray) or each.flags.writeable]
    before = _contents(arrays)
    plain = [each.item() if isinstance(each, np.integer) else each for each in arguments]
    expected = outcome_of(compiled.py_func, *plain), [each.tobytes() for each in _contents(arrays)]
    for array, contents in zip(arrays, before, strict=True):
        offload.copy(array, contents)
    outcome = outcome_of(compiled, *arguments)
    assert (outcome, [each.tobytes() for each in _contents(arrays)]) == expected, arguments
    return outcome


@contextlib.contextmanager
def python_calls():
    """Yields the names of the public functions that compiled code has had Python run on this thread."""
    names = []

    def note(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("offload.")
        name = frame.f_code.co_name
        if event == "call" and is_ours and name.startswith(("copy", "fill", "memcpy2d", "omp_", "run_plan")):
            caller = frame.f_back
            if caller.f_code.co_name != "placed" and not caller.f_code.co_name.startswith(("copy", "fill")):
                names.append(name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def entries_only():
    with python_calls() as names:
        yield
    assert names == []
