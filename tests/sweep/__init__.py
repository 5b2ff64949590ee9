"""Runs PyTorch's own samples of operators, modules and optimizers through `ostinato.jit`."""
