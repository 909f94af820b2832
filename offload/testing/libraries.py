"""Finding and opening the shared library of an OpenMP runtime."""

import ctypes
import importlib.metadata
import os

from .prototypes import MEMORY_ROUTINES, PROTOTYPES


class _SymbolInfo(ctypes.Structure):
    """`Dl_info`, which `dladdr` fills in."""

    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def _pyomps_runtime() -> str:
    """It does not import PyOMP, which works only with certain releases of numba."""
    try:
        files = importlib.metadata.files("pyomp") or []
    except importlib.metadata.PackageNotFoundError:
        raise ValueError("PyOMP is not installed; `pip install --no-deps pyomp` gets its runtime") from None
    paths = {file.name.partition(".so")[0]: str(file.locate()) for file in files if ".so" in file.name}
    if not {"libpyomp_loader", "libomptarget"} <= paths.keys():
        raise ValueError("this release of PyOMP has no runtime that we can load; install 0.6 or later")
    # libomp finds the devices only if it was loaded before libomptarget, which this library sees to.
    # Otherwise a later `import numba.openmp` in this process would have none.
    ctypes.CDLL(paths["libpyomp_loader"])
    return paths["libomptarget"]


def open_library(name: str) -> ctypes.CDLL:
    """Load it for our own use only, so that its symbols take the place of no other runtime's."""
    # The dynamic loader does not look for a bare name in the current directory.
    path = os.path.abspath(name) if os.path.isfile(name) else name
    try:
        library = ctypes.CDLL(_pyomps_runtime() if name == "pyomp" else path)
    except OSError as error:
        raise ValueError(f"{name!r} cannot be loaded as an OpenMP runtime: {error}") from None
    for routine in ("omp_get_num_devices", "omp_get_initial_device"):
        if not hasattr(library, routine):
            raise ValueError(f"{name!r} is no OpenMP runtime: it does not export {routine}")
    if not any(hasattr(library, routine) for routine in MEMORY_ROUTINES):
        raise ValueError(
            f"{name!r} has none of OpenMP's device memory routines, such as omp_target_alloc; "
            "LLVM keeps them in libomptarget.so"
        )
    return library


def files_of(library: ctypes.CDLL) -> list[str]:
    """The files that hold its routines, in the order to link them. LLVM's runtime is two."""
    files: dict[str, None] = {}
    info = _SymbolInfo()
    for name in (*MEMORY_ROUTINES, *PROTOTYPES, "GOMP_taskwait"):
        if hasattr(library, name) and ctypes.CDLL(None).dladdr(library[name], ctypes.byref(info)):
            files[os.path.normpath(os.fsdecode(info.file))] = None
    return list(files)
