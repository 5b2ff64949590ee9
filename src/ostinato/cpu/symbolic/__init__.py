"""Generators of kernels that read their sizes at run time, for plans with symbolic sizes."""
