"""Vulkite behind the interfaces of ONNX Runtime, `torch.compile` and `onnx.backend`."""
