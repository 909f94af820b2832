"""Strided copies within host memory: the mover, its row loops and its pool of threads."""
