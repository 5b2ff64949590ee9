"""Runs a function of builder values over whole tensors."""

import ctypes

import torch

from ostinato.cpu import linker, target
from ostinato.cpu.builder import DTYPES, i64, pointer, void


def compile_map(function, dtypes, result_dtype, lanes):
    """A ctypes function of a count that `lanes` divides, the result and the operands."""
    parameters = [i64, *(pointer(DTYPES[dtype]) for dtype in (result_dtype, *dtypes))]

    def generate(module):
        with module.function("map", void, parameters) as b:
            count, result, *operands = b.args
            with b.loop(0, count, lanes) as i:
                result.store(function(*(operand.load(i, lanes) for operand in operands)), i)

    pointers = [ctypes.c_void_p] * (len(dtypes) + 1)
    return linker.compile(None, generate).function("map", None, ctypes.c_int64, *pointers)


def native_map(function, *tensors, dtype=None, lanes=None):
    """`function` of flat tensors of one length, a register at a time unless `lanes` is given."""
    count = len(tensors[0])
    lanes = lanes or target.current().vector_bits // (8 * tensors[0].element_size())
    padded = [torch.cat([tensor, tensor.new_ones(-count % lanes)]) for tensor in tensors]
    result = torch.empty_like(padded[0], dtype=dtype)
    run = compile_map(function, [tensor.dtype for tensor in tensors], result.dtype, lanes)
    run(len(result), *(tensor.data_ptr() for tensor in (result, *padded)))
    return result[:count]
