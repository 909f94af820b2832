"""offload inside users' numba code. Importing it teaches numba our types and functions."""

from . import attributes, indexing, kernel_arguments, overloads

__all__ = ["attributes", "indexing", "kernel_arguments", "overloads"]
