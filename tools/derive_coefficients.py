"""Derives the polynomials of `ostinato.cpu.vmath` by Remez's exchange, and prints their module.

python tools/derive_coefficients.py > src/ostinato/cpu/vmath/coefficients.py
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np

mp.mp.dps = 80
GRID = 500
Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """`weight` turns an error of the polynomial into the relative error of the final result."""

    name: str
    meaning: str
    function: Function
    weight: Function
    interval: tuple[float, float]
    terms: dict[int, int]  # by the float's bits


def on_root(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def erf_fit(bits: int, limit: float, terms: int) -> Fit:
    return Fit(
        "ERF",
        "erfc(x) = 2^(x P(x)), up to where erf(x) rounds to 1",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        # The floor keeps the far end tame, where erfc hardly matters.
        lambda x: x * mp.ln2 * (mp.erfc(x) + 2.0 ** (4 - bits * 3 // 4)) / mp.erf(x),
        (0, limit),
        {bits: terms},
    )


HALF_LN2 = 0.3467
LOG_SQUARE = 0.02944  # of s = (m - 1) / (m + 1), for m within a factor of sqrt(2) of 1
QUARTER_TURN_SQUARE = 0.63  # of pi / 4, and a little for the rounding of the quadrant

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: abs(r**2 / mp.expm1(r)),
        (-HALF_LN2, HALF_LN2),
        {32: 5, 64: 11},
    ),
    Fit(
        "EXP2",
        "2^r = 1 + r P(r), for |r| <= 1 / 2",
        lambda r: (2**r - 1) / r,
        lambda r: r / (2**r - 1),
        (-0.5, 0.5),
        {32: 6, 64: 11},
    ),
    Fit(
        "LOG",
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        on_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        (0, LOG_SQUARE),
        {32: 3, 64: 7},
    ),
    Fit(
        "LONG_LOG",
        "2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2), to more bits than a float has",
        on_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2 / 2,
        (0, LOG_SQUARE),
        {64: 8},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2), for |r| <= pi / 4",
        on_root(lambda r: (mp.sin(r) - r) / r**3),
        on_root(lambda r: r**3 / mp.sin(r)),
        (0, QUARTER_TURN_SQUARE),
        {32: 3, 64: 6},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2), for |r| <= pi / 4",
        on_root(lambda r: (mp.cos(r) - 1) / r**2),
        on_root(lambda r: r**2 / mp.cos(r)),
        (0, QUARTER_TURN_SQUARE),
        {32: 4, 64: 7},
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2), for |t| <= 1",
        on_root(lambda t: (mp.atan(t) - t) / t**3),
        on_root(lambda t: t**3 / mp.atan(t)),
        (0, 1),
        {32: 8, 64: 20},
    ),
    erf_fit(32, 4, 9),
    erf_fit(64, 6, 23),
]


def remez(fit: Fit, terms: int) -> tuple[list[mp.mpf], mp.mpf]:
    """The coefficients, lowest first, and their largest weighted error on a Chebyshev grid."""
    low, high = fit.interval
    grid = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * GRID)) ** 2 for i in range(GRID)]
    samples = [(x, fit.function(x), fit.weight(x)) for x in grid]
    reference = [(2 * i + 1) * GRID // (2 * terms + 2) for i in range(terms + 1)]
    while True:
        points = [samples[i] for i in reference]
        rows = [
            [*(x**power for power in range(terms)), (-1) ** row / weight]
            for row, (x, _, weight) in enumerate(points)
        ]
        *coefficients, level = mp.lu_solve(rows, [y for _, y, _ in points])
        errors = [(mp.polyval(coefficients[::-1], x) - y) * weight for x, y, weight in samples]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            return coefficients, worst
        reference = alternating_peaks(errors, terms + 1)


def alternating_peaks(errors: list[mp.mpf], count: int) -> list[int]:
    peaks = [0]
    for i, error in enumerate(errors):
        if error * errors[peaks[-1]] < 0:
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def rounded(number: mp.mpf, bits: int) -> float:
    return float(np.float32(float(number))) if bits == 32 else float(number)


def pieces(number: mp.mpf, precisions: list[int]) -> list[float]:
    """Floats of the given significant bits, which add up to `number`."""
    found = []
    for precision in precisions:
        with mp.workprec(precision):
            found.append(float(+number))
        number -= found[-1]
    return found


def show(name: str, meaning: str, rows: dict[int, tuple[list[float], str]]) -> None:
    print(f"\n# {meaning}\n{name} = {{")
    for bits, (numbers, remark) in rows.items():
        print(f"    {bits}: ({remark}")
        for number in numbers:
            print(f"        {number!r},")
        print("    ),")
    print("}")


def main() -> None:
    print('"""Constants by the float\'s bits, as `tools/derive_coefficients.py` prints them."""')
    tables: dict[tuple[str, str], dict[int, tuple[list[float], str]]] = {}
    for fit in FITS:
        for bits, terms in fit.terms.items():
            coefficients, error = remez(fit, terms)
            row = [rounded(c, bits) for c in coefficients], f"  # error {float(error):.1e}"
            tables.setdefault((fit.name, fit.meaning), {})[bits] = row
    for (name, meaning), rows in tables.items():
        show(name, meaning, rows)
    sums = [
        ("LN2", "ln(2); the first piece times an exponent is exact", +mp.ln2, [16, 24], [42, 53]),
        ("HALF_PI", "pi / 2", mp.pi / 2, [24] * 3, [53] * 3),
    ]
    for name, meaning, number, single, double in sums:
        show(name, meaning, {32: (pieces(number, single), ""), 64: (pieces(number, double), "")})


if __name__ == "__main__":
    main()
