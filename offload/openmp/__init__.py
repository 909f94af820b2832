"""The OpenMP front end: the device memory routines, for Python and for `@njit` callers."""
