"""How Triton spells each primitive: a template over the names of its operands."""

import ctypes
import math
import sys

import torch

DTYPES = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.int64: "tl.int64",
    torch.bool: "tl.int1",
}

# Eager's CUDA kernels call libdevice too. Triton's own `exp` is a coarser approximation.
_LIBDEVICE = "exp expm1 log log1p tanh erf sin cos floor ceil trunc"

_ANY = {
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE.split()},
    "round": "libdevice.rint({0})",
    "pow": "libdevice.pow({0}, {1})",
    "atan2": "libdevice.atan2({0}, {1})",
    "sigmoid": "1 / (1 + libdevice.exp(-{0}))",
    "sqrt": "tl.sqrt({0})",
    "neg": "{0} * -1",  # Triton's `-x` is `0 - x`, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "not": "~{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "tl.where(({1} < 0) | ({1} > 63), 0, {0} << ({1} & 63))",
    "shr": "{0} >> tl.where(({1} < 0) | ({1} > 63), 63, {1})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "tl.where({0}, {1}, {2})",
    "floordiv": "floordiv({0}, {1})",
    "mod": "mod({0}, {1})",
    "philox": "uniform({0}, {1} + {2}, 0, {dtype})",
    "philox_normal": "normal({0}, {1} + {2}, {dtype})",
}
_BY_DTYPE = {
    torch.float32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    torch.int64: {
        **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
        "philox": "(word({0}, {1} + {2}, 0) << 32) | word({0}, {1} + {2}, 1)",
    },
    torch.bool: {
        **dict.fromkeys(("add", "maximum"), "{0} | {1}"),
        **dict.fromkeys(("mul", "minimum"), "{0} & {1}"),
        "abs": "{0}",
    },
}

#: The functions that templates call, by name. A kernel's module holds those that it needs.
HELPERS = {
    "floordiv": """
def floordiv(a, b):
    b = tl.where(b == 0, 1, b)
    rest = a % b
    return a // b - ((rest != 0) & ((rest < 0) != (b < 0))).to(tl.int64)
""",
    "mod": """
def mod(a, b):
    b = tl.where(b == 0, 1, b)
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
""",
    # These three follow `ir.philox_words`.
    "word": """
def word(seed, position, plane: tl.constexpr):
    seed, position = tl.broadcast(seed, position)
    count = position.to(tl.uint64) >> 2
    low, high = count.to(tl.uint32), (count >> 32).to(tl.uint32)
    zero = low * 0
    w0, w1, w2, w3 = tl.philox(seed, low, high, zero + plane, zero, 10)
    odd, late = (position & 1) != 0, (position & 2) != 0
    return tl.where(late, tl.where(odd, w3, w2), tl.where(odd, w1, w0)).to(tl.int64)
""",
    "uniform": """
def uniform(seed, position, which: tl.constexpr, dtype: tl.constexpr):
    if dtype == tl.float32:
        found = (word(seed, position, which) >> 8).to(dtype) * 2.0**-24
    else:
        high, low = word(seed, position, 2 * which), word(seed, position, 2 * which + 1)
        found = ((high >> 5 << 26) | (low >> 6)).to(dtype) * 2.0**-53
    return found
""",
    "normal": """
def normal(seed, position, dtype: tl.constexpr):
    radius = libdevice.sqrt(-2 * libdevice.log(1 - uniform(seed, position, 0, dtype)))
    angle = uniform(seed, position, 1, dtype) * tl.full([1], 6.283185307179586, dtype)
    return radius * libdevice.cos(angle)
""",
}


def pointwise(name: str, dtype: torch.dtype, args: list[str]) -> str | None:
    """Return the Triton expression of a primitive with this result dtype, or None."""
    if name == "convert":
        return f"{args[0]} != 0" if dtype is torch.bool else f"{args[0]}.to({DTYPES[dtype]})"
    template = _BY_DTYPE.get(dtype, {}).get(name) or _ANY.get(name)
    return template and template.format(*args, dtype=DTYPES[dtype])


def constant(number: float, dtype: torch.dtype, shape: str) -> str:
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(number)}, {DTYPES[dtype]})"
    element = (ctypes.c_float if dtype is torch.float32 else ctypes.c_double)(number)
    if math.isfinite(element.value) and repr(element.value) != "-0.0":
        return f"tl.full({shape}, {element.value!r}, {DTYPES[dtype]})"
    # These have no literal, and `tl.full` makes every zero a positive one.
    bits = int.from_bytes(bytes(element), sys.byteorder, signed=True)
    return f"tl.full({shape}, {bits}, tl.int{8 * dtype.itemsize}).to({DTYPES[dtype]}, bitcast=True)"


def identity(reduction: str, dtype: torch.dtype) -> float:
    """Return what a reduction gives for no elements."""
    if reduction == "sum":
        return 0
    highest = reduction == "amin"
    if dtype is torch.bool:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


#: The pointwise primitive that each reduction repeats.
STEPS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def across_rows(reduction: str, dtype: torch.dtype, tile: str) -> str:
    """Return the Triton expression that reduces each row of a tile to one element."""

    def rows(function: str, operand: str) -> str:
        return f"tl.{function}({operand}, 1)[:, None]"

    function = reduction.removeprefix("a")
    if dtype is torch.bool:
        return rows(function, f"{tile}.to(tl.int32)") + " != 0"
    if reduction == "sum" or not dtype.is_floating_point:
        return rows(function, tile)
    # Triton's extremes pass over NaN. The sum of a row's NaNs brings them back.
    nans = rows("sum", f"tl.where({tile} != {tile}, {tile}, 0)")
    return f"tl.where({nans} != 0, {nans}, {rows(function, tile)})"
