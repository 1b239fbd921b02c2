"""Kernels that run two layers in one dispatch."""
