"""Graphs with CUDA tensors as CUDA graphs, whose fused kernels are Triton's."""
