"""Graphs with CUDA tensors as CUDA graphs, whose fused kernels are Triton's."""

from ostinato.cuda.devices import holds_cuda
from ostinato.cuda.executable import CudaExecutable

__all__ = ["CudaExecutable", "holds_cuda"]
