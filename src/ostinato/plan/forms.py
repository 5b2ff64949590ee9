"""The forms of `Product` besides `Matmul`, as plain data. Strides count elements."""

from typing import Any, NamedTuple

import torch

from ostinato.ir.cells import CELLS
from ostinato.ir.immutable import immutable
from ostinato.plan.steps import Matmul

#: A block of queries holds its scores against all keys, which must stay in the cache.
MAX_KEYS = 2048


class Slide(NamedTuple):
    """One axis of a window: tap `t` of result `r` lies at `origin + r * step + t * dilation`."""

    size: int
    stride: int
    results: int
    taps: int
    origin: int
    step: int
    dilation: int

    @property
    def reach(self) -> int:
        """The distance from the lowest position in a window to the highest."""
        return (self.taps - 1) * abs(self.dilation)

    @property
    def lowest(self) -> int:
        """The lowest position in the first result's window."""
        return self.origin - (self.reach if self.dilation < 0 else 0)

    @property
    def pads(self) -> bool:
        """Whether any window reaches outside the image, or at a symbolic size could do so."""
        if type(self.size) is not int or type(self.results) is not int:
            return self.lowest < 0 or self.dilation < 0
        return self.lowest < 0 or self.lowest + self.span(self.results) > self.size

    def span(self, results: Any) -> Any:
        """Return how many positions lie under so many adjacent results, or between their taps."""
        return (results - 1) * self.step + self.reach + 1

    def past_lowest(self, tap: Any) -> Any:
        return tap * self.dilation + (self.origin - self.lowest)


class Window(NamedTuple):
    """A window that slides down and across images whose channels are `channel` apart."""

    axes: tuple[Slide, Slide]
    channel: int

    @property
    def taps(self) -> int:
        return self.axes[0].taps * self.axes[1].taps

    @property
    def pixels(self) -> int:
        return self.axes[0].results * self.axes[1].results

    @property
    def pads(self) -> bool:
        return any(axis.pads for axis in self.axes)


@immutable()
class Convolution:
    """The product of `[filters, channels * taps]` and an unfolded `[channels * taps, pixels]`.

    The window takes the place of the image's last two strides in `product`. If `channels_last`,
    the result's channels are adjacent. If `prepared`, a third operand holds the filters again, in
    the form that the kernel multiplies by.
    """

    product: Matmul
    window: Window
    channels_last: bool = False
    prepared: bool = False


@immutable()
class FilterGradient:
    """The sum over `images` of `[filters, pixels]` times unfolded `[pixels, channels * taps]`.

    The first operand is dense, and if `channels_last` its filters are adjacent.
    """

    product: Matmul
    window: Window
    images: int
    gradient_step: int
    image_step: int
    channels_last: bool = False


@immutable()
class MaxPool:
    """Max pooling into `[*planes, pixels]`. If `indices`, the kernel also fills those, densely."""

    dtype: torch.dtype
    planes: tuple[int, int]
    image_step: int
    window: Window
    indices: bool


@immutable()
class MaxPoolGradient:
    """The sums in `[*planes, size]` of a dense `[*planes, pixels]` gradient, by dense indices.

    If `channels_last`, all three have their second dimension innermost.
    """

    dtype: torch.dtype
    planes: tuple[int, int]
    pixels: int
    size: int
    channels_last: bool = False


class Spans(NamedTuple):
    """One axis of pooling: result `r` covers `range(firsts[r], stops[r], step)`."""

    firsts: tuple[int, ...]
    stops: tuple[int, ...]
    counts: tuple[int, ...]
    step: int = 1


@immutable()
class Pool:
    """Pooling of dense channels-last images of one `shape`, into `[*planes, pixels]`.

    | kind | each result |
    |---|---|
    | "max" | the largest that it covers. If `indices`, the kernel fills those, channels-last |
    | "mean" | the sum of what it covers, divided by its own two `counts` |
    | "spread" | the sum of what it covers, each divided by its `counts`: the gradient of "mean" |
    """

    dtype: torch.dtype
    kind: str
    planes: tuple[int, int]
    shape: tuple[int, int]
    axes: tuple[Spans, Spans]
    indices: bool

    @property
    def pixels(self) -> int:
        return len(self.axes[0].firsts) * len(self.axes[1].firsts)


@immutable()
class Attention:
    """`softmax(scale * q @ k.T + mask) @ v`, over `[*batch, queries, width]`.

    `strides` are those of q, k, v, the mask if any, and the logarithms of the softmax's sums, which
    the kernel fills. All but the mask are adjacent along the width.
    """

    dtype: torch.dtype
    batch: tuple[int, ...]
    queries: int
    keys: int
    width: int
    scale: float
    causal: bool
    strides: tuple[tuple[int, ...], ...]


@immutable()
class AttentionGradient:
    """The gradients of attention. That of q is the result, and the kernel fills those of k and v.

    The operands of `forward` are followed by its output, the output's gradient and the gradients of
    k and v. `strides` are those of these four.
    """

    forward: Attention
    strides: tuple[tuple[int, ...], ...]


@immutable()
class Recurrence:
    """A recurrent layer's loop, over the operands that `ir.recurrence` describes.

    It reads the inputs, the transposed weight, the bias, the first states and the counts. The
    outputs are its result, and it fills the last states and what is saved. All are dense, and the
    weight is in panels of `panel_width` columns.
    """

    dtype: torch.dtype
    cell: str
    reverse: bool
    steps: int
    rows: int
    batch: int
    width: int

    @property
    def multiply_adds(self) -> int:
        return self.rows * CELLS[self.cell].gates * self.width**2


@immutable()
class RecurrenceGradient:
    """The gradient of a recurrence's inputs. It fills the operator's other results.

    It reads the weight, the counts, what was saved, and the gradients of the outputs and of the
    last states.
    """

    forward: Recurrence


@immutable()
class ByteProduct:
    """`ir.quantised.byte_product` of dense `[m, k]` steps, their zero, and a constant weight."""

    m: int
    n: int
    k: int


@immutable()
class Cholesky:
    """The upper factor of each `[n, n]` matrix, from its upper triangle. The kernel fills it.

    Here and in the next two forms, `strides` are those of each operand, and begin with the batch's.
    """

    dtype: torch.dtype
    batch: tuple[int, ...]
    n: int
    strides: tuple[tuple[int, ...], ...]


@immutable()
class Lu:
    """LU factorisation with partial pivoting. It fills the factors and pivots, as LAPACK does.

    If `summary` is "det" or "sign", it also fills the determinant or the sign of that.
    """

    dtype: torch.dtype
    batch: tuple[int, ...]
    n: int
    strides: tuple[tuple[int, ...], ...]
    summary: str | None


class Sweep(NamedTuple):
    """One triangular solve. `lower` describes the matrix after it is `transposed`."""

    transposed: bool
    lower: bool
    unit: bool


@immutable()
class Substitution:
    """Triangular solves, one after another, with the triangles of one `[n, n]` matrix.

    It reads that matrix, any pivots, and `[n, columns]` right-hand sides, and fills the solution.
    `swaps` says whether the pivots are applied "before" the sweeps, or undone "after" them.
    """

    dtype: torch.dtype
    batch: tuple[int, ...]
    n: int
    strides: tuple[tuple[int, ...], ...]
    columns: int
    sweeps: tuple[Sweep, ...]
    swaps: str | None


LINEAR_ALGEBRA = (Cholesky, Lu, Substitution)


@immutable()
class Scan:
    """The operator `name` along the middle of a dense `[outer, length, inner]`.

    It fills the values, and for extremes their indices too.
    """

    dtype: torch.dtype
    name: str
    outer: int
    length: int
    inner: int

    @property
    def elements(self) -> int:
        return self.outer * self.length * self.inner


def panel_width(columns: int) -> int:
    """Return the width of the panels of a recurrence's weight, each of which lies in one piece."""
    return next((width for width in (64, 32) if columns % width == 0), columns)


def can_exit(form: Any) -> bool:
    """Return whether a form's kernel may exit.

    A convolution's does on multiplying padding by an infinity or a NaN.
    """
    if isinstance(form, LINEAR_ALGEBRA):
        return True
    return isinstance(form, Convolution | FilterGradient) and form.window.pads
