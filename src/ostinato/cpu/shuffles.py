"""Transposition in registers."""

from ostinato.cpu.builder import Operand, Value


def across(lines: list[Value], at: Operand, run: int) -> list[Value]:
    """Load `run` adjacent elements from `at` in each line, as vectors with a lane for each line."""
    runs = [line.load(at, run) for line in lines]
    return transposed([joined(runs[i::run]) for i in range(run)])


def joined(pieces: list[Value]) -> Value:
    """Concatenate the lanes of `pieces`. More lanes follow if their number is no power of two."""
    if pieces[0].type.lanes == 1:
        vector = pieces[0].splat(len(pieces))
        for lane, piece in enumerate(pieces[1:], 1):
            vector = vector.with_lane(lane, piece)
        return vector
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.lanes)
        pieces = [x.shuffle(both, y) for x, y in zip(pieces[::2], [*pieces[1::2], pieces[-1]])]
    return pieces[0]


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose each square of as many lanes as there are vectors, by rounds of interleaving."""
    size, lanes = len(vectors), vectors[0].type.lanes
    low = [i // size * size + i % size // 2 + i % 2 * lanes for i in range(lanes)]
    high = [lane + size // 2 for lane in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :])
        vectors = [x.shuffle(half, y) for x, y in pairs for half in (low, high)]
    return vectors
