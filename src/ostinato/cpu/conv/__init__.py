"""Operators that slide a window over images: convolution as an implicit product, and pooling."""

from ostinato.cpu.conv.pooling import max_pool, max_pool_gradient
from ostinato.cpu.conv.products import convolution, filter_gradient

__all__ = ["convolution", "filter_gradient", "max_pool", "max_pool_gradient"]
