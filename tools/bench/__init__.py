"""Compares edged with onnxruntime in-process, Triton and mosec. docs/performance.md has the method."""
