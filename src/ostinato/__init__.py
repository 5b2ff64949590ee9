"""A checked trace-and-replay compiler for PyTorch."""
