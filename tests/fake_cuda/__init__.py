"""A stand-in for libcuda with two GPUs, so that the real NVPTX plugin runs where there is none.

It refuses what an H100 with driver 580 refuses. Device addresses cannot be read by the host, queued work
happens only when something waits for it, and kernels are the plugin's own, compiled for the CPU.
The calls that spoil a graph capture there, or that hold up other threads, do so here too.
"""

from .driver import FakeCuda

__all__ = ["FakeCuda"]
