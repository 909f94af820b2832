"""Reading and exporting other libraries' arrays and streams: NumPy, DLPack, PyTorch, CuPy and numba."""
