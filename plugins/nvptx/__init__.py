"""NVIDIA GPUs, through the driver alone."""

from .plugin import NvptxPlugin

__all__ = ["NvptxPlugin"]
