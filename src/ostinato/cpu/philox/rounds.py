"""The rounds of Philox4x32-10 as two shared routines: for words in a row, and for any word."""

from ostinato.cpu.builder import Builder, Value, i32, i64, void
from ostinato.cpu.target import Target
from ostinato.ir.philox_words import BLOCK, KEY_STEPS, MULTIPLIERS, ROUNDS

# Each round waits for the one before it, so this many sets of registers are interleaved.
# On AVX2 four spill, and are still a sixth faster than two.
_INTERLEAVED = 4
# Shuffles are cheap within this many 32-bit lanes.
_QUAD = 4
_LOW = 0xFFFF_FFFF

State = tuple[Value, Value, Value, Value]


def batch_words(target: Target) -> int:
    return _INTERLEAVED * BLOCK * target.lanes(i32)


def fill(out: Value, count: Value, seed: Value, start: Value, plane: int) -> None:
    """Store `count` words from position `start`. Both are multiples of a batch."""
    out.b.routine("philox.fill", _write_fill, void, out, count, seed, start, plane)


def word_at(seed: Value, position: Value, plane: int) -> Value:
    """Return the word at each lane's position. Each lane computes a whole block for it."""
    result = i32.vector(position.type.lanes)
    return seed.b.routine(f"philox.word.{result}", _write_word, result, seed, position, plane)


def _write_word(b: Builder) -> None:
    seed, position, plane = b.args
    block = position.lshr(2)
    # Only the low half of each 64-bit lane means anything.
    c0, c1, c2, c3 = map(b.variable, b.unify(block, block.lshr(32), plane, 0))
    with b.loop(ROUNDS) as round:
        p0, p1 = ((c.value & _LOW) * multiplier for c, multiplier in zip((c0, c2), MULTIPLIERS))
        c0.value = p1.lshr(32) ^ c1.value ^ (seed + round * KEY_STEPS[0])
        c2.value = p0.lshr(32) ^ c3.value ^ (seed.lshr(32) + round * KEY_STEPS[1])
        c1.value, c3.value = p1, p0
    odd, late = (position & 1) != 0, (position & 2) != 0
    pairs = b.select(odd, c3.value, c2.value), b.select(odd, c1.value, c0.value)
    b.ret(b.select(late, *pairs).to(i32))


def _write_fill(b: Builder) -> None:
    """Write the routine of `fill`. A register holds one word of as many blocks as it has lanes.

    No carry falls inside a batch, so three words of its counters are scalars, and so is much of
    the first two rounds.
    """
    out, count, seed, start, plane = b.args
    lanes = b.target.lanes(i32)
    halves = seed.to(i32), seed.lshr(32).to(i32)
    keys = [
        [(half + round * step).splat(lanes) for half, step in zip(halves, KEY_STEPS)]
        for round in range(ROUNDS)
    ]
    # Each lane takes the block that `_transposed` will put in its place.
    blocks = [lane % _QUAD * (lanes // _QUAD) + lane // _QUAD for lane in range(lanes)]
    with b.loop(0, count, batch_words(b.target)) as at:
        first = (start + at).lshr(2)
        same = first.lshr(32).to(i32), plane.to(i32), b.value(0, i32)
        states = [
            (b.vector([n * lanes + block for block in blocks], i32) + first.to(i32), *same)
            for n in range(_INTERLEAVED)
        ]
        for round, key in enumerate(keys):
            states = [_round(state, key, last=round == ROUNDS - 1) for state in states]
        for n, words in enumerate(words for state in states for words in _transposed(state)):
            out.store(words, at + n * lanes)


def _round(state: State, key: list[Value], last: bool) -> State:
    c0, c1, c2, c3 = state
    high0, low0 = _product(c0, MULTIPLIERS[0], last)
    high1, low1 = _product(c2, MULTIPLIERS[1], last)
    return _mixed(high1, c1, key[0]), low1, _mixed(high0, c3, key[1]), low0


def _mixed(high: Value, word: Value, key: Value) -> Value:
    """Return the xor of all three: scalars first, and last the product, which is ready latest."""
    first, second = (high, word) if high.type.lanes == 1 else (word, high)
    return second ^ (first ^ (key if first.type.lanes > 1 else key.lane(0)))


def _product(x: Value, multiplier: int, last: bool) -> tuple[Value, Value]:
    """Return the high and low halves of `x * multiplier`.

    One shuffle gathers the high halves from the even and odd products, at the price of swapping
    the middle lanes of each four. The low halves stay unswapped, which is the order of the high
    halves that they meet a round later; only after the last round must the two orders match.
    """
    lanes = x.type.lanes
    if lanes == 1:
        product = x.to(i64, unsigned=True) * multiplier
        return product.lshr(32).to(i32), product.to(i32)
    pairs = x.bitcast(i64)
    even, odd = ((half * multiplier).bitcast(i32) for half in (pairs & _LOW, pairs.lshr(32)))
    if x.b.target.isa == "avx512":
        # Any shuffle is one instruction there, and a multiplication of 32-bit lanes often two.
        picks = [lane - lane % 2 + lane % 2 * lanes for lane in range(lanes)]
        return even.shuffle([pick + 1 for pick in picks], odd), even.shuffle(picks, odd)
    high = _in_quads(even, odd, (1, 3, 5, 7))
    return high, _in_quads(even, odd, (0, 2, 4, 6)) if last else x * multiplier


def _transposed(state: State) -> list[Value]:
    """Return four registers in which each four lanes are one block's words."""
    c0, c1, c2, c3 = state
    return [
        _in_quads(_in_quads(c0, c1, words), _in_quads(c2, c3, words), pairs)
        for words in ((0, 4, 1, 5), (2, 6, 3, 7))
        for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _in_quads(x: Value, y: Value, picks: tuple[int, ...]) -> Value:
    """Shuffle each four lanes of `x` (picks 0 to 3) with those of `y` (4 to 7), all alike."""
    lanes = x.type.lanes
    places = [pick % _QUAD + pick // _QUAD * lanes for pick in picks]
    return x.shuffle([quad + place for quad in range(0, lanes, _QUAD) for place in places], y)
