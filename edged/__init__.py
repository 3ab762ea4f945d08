"""Runs ONNX models on an NVIDIA Jetson. The names in `__all__` are the whole public Python interface."""

from edged.errors import EdgedError
from edged.version import __version__

__all__ = ["EdgedError", "__version__"]
