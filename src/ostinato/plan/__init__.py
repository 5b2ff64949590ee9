"""Graph to kernels and buffers."""
