"""Vector loads and stores at any stride and length, which touch no element past their last.

A vector has a power of two of lanes. Those beyond the `count` in use repeat the last of them, so
they raise no false alarm in a check and change no maximum.
"""

from ostinato.cpu.builder import Value

# Up to this stride, one wide load and a shuffle beat a load for each lane.
MAX_SHUFFLED_STRIDE = 4


def padded(count: int) -> int:
    """Return the lanes of a vector that holds `count` elements."""
    return 1 << (count - 1).bit_length()


def lane_numbers(count: int) -> list[int]:
    """Return the element that each lane holds."""
    return [min(lane, count - 1) for lane in range(padded(count))]


def pad(value: Value) -> Value:
    count = value.type.lanes
    return value if padded(count) == count else value.shuffle(lane_numbers(count))


def load(first: Value, stride: int, count: int) -> Value:
    if count == 1 or stride == 0:
        return first.load()
    if stride == 1:
        return pad(first.load(lanes=count))
    if isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE:
        reach = (count - 1) * stride
        lowest = min(reach, 0)
        window = first.load(lowest, lanes=abs(reach) + 1)
        return window.shuffle([lane * stride - lowest for lane in lane_numbers(count)])
    found = first.load().splat(padded(count))
    for lane in range(1, count):
        found = found.with_lane(lane, first.load(lane * stride))
    return found if padded(count) == count else found.shuffle(lane_numbers(count))


def store(first: Value, stride: int, count: int, value: Value) -> None:
    if count == 1 or stride != 1:
        for lane in range(count):
            first.store(value.lane(lane), lane * stride)
    elif value.type.lanes in (1, count):
        first.store(value.splat(count))
    else:
        first.store(value.shuffle(range(count)))
