"""Kernels for a plan whose sizes are polynomials. They read their sizes at run time."""
