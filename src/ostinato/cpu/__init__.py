"""Generates machine code for the kernels of a plan, through LLVM."""
