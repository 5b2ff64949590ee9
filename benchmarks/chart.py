"""The speed of each engine over eager's as an SVG: `python -m benchmarks.chart results.json`."""

import json
import sys
from html import escape
from pathlib import Path

#: Each bar is the fastest of its engines.
_BARS = {
    "ostinato": (("ostinato",), "#0b6bcb"),
    "torch.compile": (("inductor", "inductor_cpp"), "#e08a1e"),
    "TorchScript": (("trace",), "#8a8f98"),
    "ONNX Runtime": (("onnxruntime",), "#3d9970"),
    "OpenVINO": (("openvino",), "#8e5bb5"),
}
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 720, 140, 50, 56, 11, 9


def speed_ups(seconds):
    found = {}
    for label, (engines, _) in _BARS.items():
        if times := [seconds[engine] for engine in engines if engine in seconds]:
            found[label] = seconds["eager"] / min(times)
    return found


def svg(speed):
    rows = {name: speed_ups(row["seconds"]) for name, row in speed.items()}
    scale = (_WIDTH - _LEFT - _RIGHT) / max(max(row.values()) for row in rows.values())
    parts = [_text(12, 20, "Times as fast as eager PyTorch; the line is eager", size=14)]
    for at, (label, (_, colour)) in enumerate(_BARS.items()):
        x = _LEFT + 110 * at
        parts += [_box(x, 31, _BAR, colour), _text(x + 16, 40, label)]
    y = _TOP
    for name, row in rows.items():
        parts.append(_text(_LEFT - 8, y + _BAR * len(row) / 2 + 3, name, anchor="end"))
        for label, ratio in row.items():
            parts.append(_box(_LEFT, y, ratio * scale, _BARS[label][1]))
            parts.append(_text(_LEFT + max(ratio, 1) * scale + 4, y + 9, f"{ratio:.1f}", size=10))
            y += _BAR
        y += _GAP
    parts.append(f'<path d="M{_LEFT + scale:.1f} {_TOP - 4}V{y - 4}" stroke="#222"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y}" width="{_WIDTH}" '
        'font-family="sans-serif" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>"
    )


def _box(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{colour}"/>'


def _text(x, y, text, size=12, anchor="start"):
    place = f'x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}"'
    return f"<text {place}>{escape(text)}</text>"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(svg(json.loads(Path(sys.argv[1]).read_text())["speed"]))
