"""The reference Philox, and the operator that stands for a draw."""

import pytest
import torch

from ostinato.ir import philox_words
from ostinato.ir.philox import philox_rand, reference

CPU = torch.device("cpu")


def draw(count, dtype, seed=0, offset=0, distribution="uniform"):
    return reference([count], torch.tensor(seed), torch.tensor(offset), distribution, dtype, CPU)


def tensors(text):
    return tuple(torch.tensor(int(word, 16)) for word in text.split())


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_known_answers(counter, key, expected):
    assert philox_words.block(tensors(counter), tensors(key)) == tensors(expected)


def test_a_float32_is_the_top_of_a_word():
    values, offset = draw(4, torch.float32)
    assert (values * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]
    assert offset == 4


def test_the_seed_is_the_key_and_the_position_the_counter():
    bits, _ = draw(1, torch.int64, seed=0x299F31D0_A4093822, offset=4 * 0x5A308D3_243F6A88 + 2)
    high, low = (
        philox_words.block(tensors(f"243f6a88 5a308d3 {plane} 0"), tensors("a4093822 299f31d0"))[2]
        for plane in range(2)
    )
    assert bits.item() % 2**64 == int(high) << 32 | int(low)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_offsets_count_elements(dtype):
    assert torch.equal(draw(9, dtype, offset=3)[0], draw(12, dtype)[0][3:])


@pytest.mark.parametrize(
    ("seed", "distribution", "dtype"),
    [
        (torch.tensor(0), "cauchy", torch.float32),
        (torch.tensor(0), "normal", torch.int64),
        (torch.tensor(0), "uniform", torch.float16),
        (torch.tensor([0, 1]), "uniform", torch.float32),
        (torch.tensor(0.5), "uniform", torch.float32),
    ],
)
def test_the_operator_rejects_what_it_cannot_draw(seed, distribution, dtype):
    with pytest.raises(ValueError, match="philox_rand"):
        philox_rand([3], seed, torch.tensor(0), distribution, dtype, CPU)
