"""Kernels for small matrices: LU and Cholesky factorisations, and substitution."""
