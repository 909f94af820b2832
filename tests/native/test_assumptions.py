"""A numba, NumPy or CPython that is not as we assume gives a clear error, before anything is copied."""

import re

import pytest

_FIRST_COPY = """
    import numba, numpy as np
    {before}
    dst = np.zeros(2)
    try:
        import offload
        from offload.native import cpython, libc
        {after}
        offload.copy(dst, np.ones(2))
    except (ImportError, RuntimeError) as error:
        print(dst.any(), error)
"""
# A field that has moved is the same, to us, as a struct that is read from the wrong place.
_SHIFTED = "cpython.at = lambda struct, address: struct.from_address(address + 8 * (struct is cpython.{}))"


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("del numba.core.lowering.Lower", "", "a private part of numba that has moved.*Lower"),
        ("del numba.core.interpreter.Interpreter.post_process", "", "Interpreter has `post_process`"),
        ("del numba.core.base.BaseContext.declare_function", "", "BaseContext has `declare_function`"),
        ("", _SHIFTED.format("CDataObject"), "CPython's objects"),
        ("", _SHIFTED.format("PyArrayObject"), "NumPy's arrays are laid out"),
        ("", _SHIFTED.format("PyArrayDescr"), "NumPy's dtypes are laid out"),
        ("", "libc.Mutex = libc.Timespec", "a pthread mutex"),
    ],
)
def test_a_false_assumption_is_named(run_python, before, after, message):
    output = run_python(_FIRST_COPY.format(before=before, after=after))
    assert re.match(f"False offload cannot run on Python .*numba .*{message}.*Install the versions", output)
