"""Runs a plan whose sizes are polynomials: one set of kernels and one table serve every size."""

from ostinato.cpu.sized.images import can_generate
from ostinato.cpu.sized.program import SizedProgram

__all__ = ["SizedProgram", "can_generate"]
