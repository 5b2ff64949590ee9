"""Philox4x32-10 in plain ATen, and the numbers that its words stand for.

The key is the seed's low and high half. Word `n` of plane `p` is output `n % 4` of the counter
`(low half of n // 4, high half of n // 4, p, 0)`. Element `index` of a draw takes word
`offset + index` of as many planes as it needs, so an offset counts elements whatever their type.
"""

import math

import torch
from torch import Tensor

from ostinato.ir.graph import Type

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
BLOCK = 4  # words for each counter

_LOW = 0xFFFF_FFFF


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _LOW, (x >> 32) & _LOW


def block(counter: tuple[Tensor, ...], key: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return four words from a counter of four and a key of two, each held in an int64."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = _halves(c0 * MULTIPLIERS[0]), _halves(c2 * MULTIPLIERS[1])
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + KEY_STEPS[0]) & _LOW, (k1 + KEY_STEPS[1]) & _LOW
    return c0, c1, c2, c3


def words(seed: Tensor, position: Tensor, plane: int) -> Tensor:
    """Return the word of `plane` at each position. Positions are unsigned, and wrap round."""
    low, high = _halves((position >> 2) & (1 << 62) - 1)
    counter = low, high, torch.full_like(low, plane), torch.zeros_like(low)
    w0, w1, w2, w3 = block(counter, _halves(seed))
    odd, late = (position & 1) != 0, (position & 2) != 0
    return torch.where(late, torch.where(odd, w3, w2), torch.where(odd, w1, w0))


def _unit(dtype: torch.dtype, seed: Tensor, position: Tensor, which: int) -> Tensor:
    """Return floats in [0, 1), from 24 bits of one plane, or for float64 from 53 bits of two."""
    if dtype == torch.float32:
        return (words(seed, position, which) >> 8).to(dtype) * 2.0**-24
    high, low = (words(seed, position, 2 * which + half) for half in range(2))
    return ((high >> 5 << 26) | (low >> 6)).to(dtype) * 2.0**-53


def _position(result: Type, offset: Tensor | int, index: Tensor | int) -> Tensor:
    return torch.as_tensor(index, device=result.device) + offset


def uniform(result: Type, seed: Tensor | int, offset: Tensor | int, index: Tensor | int) -> Tensor:
    """Return uniform floats in [0, 1), or int64s of the full range."""
    key, position = torch.as_tensor(seed), _position(result, offset, index)
    if result.dtype == torch.int64:
        return (words(key, position, 0) << 32) | words(key, position, 1)
    return _unit(result.dtype, key, position, 0)


def normal(result: Type, seed: Tensor | int, offset: Tensor | int, index: Tensor | int) -> Tensor:
    """Return standard normal floats, by the Box-Muller transform. Devices agree to rounding."""
    key, position = torch.as_tensor(seed), _position(result, offset, index)
    first, second = (_unit(result.dtype, key, position, which) for which in range(2))
    return torch.sqrt(-2 * torch.log(1 - first)) * torch.cos(second * math.tau)
