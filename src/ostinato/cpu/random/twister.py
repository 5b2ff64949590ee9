"""MT19937, vectorised, working in place on the state of one of torch's generators."""

from ostinato._torch.generator import BLOCK, LEFT, NEXT, WORDS
from ostinato.cpu.builder import Builder, Operand, Value, i32, i64, void

_PARTNER = 397  # how far ahead lies the word that is mixed into each new one
_MATRIX = 0x9908_B0DF
_TOP_BIT = 0x8000_0000


def take(state: Value, words: Value, count: Operand) -> None:
    """Copy the stream's next `count` words, which are yet to be tempered, to `words`.

    It may overwrite `WORDS` more after them.
    """
    b = state.b
    b.routine("twister.take", _write_advance, void, state, b.value(count, i64), words)


def skip(state: Value, count: Value) -> None:
    """Pass over the stream's next `count` words."""
    state.b.routine("twister.skip", _write_advance, void, state, count)


def temper(y: Value) -> Value:
    y ^= y.lshr(11)
    y ^= (y << 7) & 0x9D2C_5680
    y ^= (y << 15) & 0xEFC6_0000
    return y ^ y.lshr(18)


def _write_advance(b: Builder) -> None:
    state, count, *copies = b.args
    left, following, block = (state.field(offset, i32) for offset in (LEFT, NEXT, BLOCK))
    done = b.variable(0)
    with b.while_(lambda: done.value < count):
        targets = [words + done.value for words in copies]
        # Like eager, renew the block only when a word of it is wanted.
        with b.branch(left[0] == 1) as (spent, begun):
            with spent:
                _renew(block, targets)
                left[0], following[0] = WORDS + 1, 0
            with begun:
                size = b.min(count - done.value, left[0].to(i64) - 1) * i32.bytes
                for target in targets:
                    b.copy(target, block + following[0], size)
        step = b.min(count - done.value, left[0].to(i64) - 1)
        left[0] -= step.to(i32)
        following[0] += step.to(i32)
        done.value += step


def _renew(block: Value, copies: list[Value]) -> None:
    b = block.b
    lanes = b.target.lanes(i32)
    last = WORDS - lanes

    def around_the_end(start: int) -> Value:
        indices = range(start - last, start - last + lanes)
        return block.load(last, lanes).shuffle(indices, block.load(0, lanes))

    def twist(at: Operand, successor: Value, partner: Value) -> None:
        mixed = (block.load(at, lanes) & _TOP_BIT) | (successor & _TOP_BIT - 1)
        renewed = partner ^ mixed.lshr(1) ^ ((successor << 31 >> 31) & _MATRIX)
        for target in (block, *copies):
            target.store(renewed, at)

    seam = (WORDS - _PARTNER) // lanes * lanes  # the vector whose partners wrap around
    with b.loop(0, seam, lanes) as i:
        twist(i, block.load(i + 1, lanes), block.load(i + _PARTNER, lanes))
    twist(seam, block.load(seam + 1, lanes), around_the_end(seam + _PARTNER))
    with b.loop(seam + lanes, last, lanes) as i:
        twist(i, block.load(i + 1, lanes), block.load(i + (_PARTNER - WORDS), lanes))
    twist(last, around_the_end(last + 1), block.load(last + _PARTNER - WORDS, lanes))
