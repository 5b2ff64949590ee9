"""The matrix product: register tiles over cache blocks, then a fused epilogue."""

from ostinato.cpu.matmul.driver import generate

__all__ = ["generate"]
