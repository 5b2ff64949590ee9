"""Running sums, products and extremes along one dimension. Any size may be a parameter."""

from ostinato.cpu.builder import DTYPES, Module, Value, f64, i64
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import Int, is_one
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.plan.forms import Scan


def generate(module: Module, form: Scan, epilogue: Epilogue) -> KernelInfo:
    is_large = at_typical(form).elements > costs.PARALLEL
    with kernel_for(module, "scan", DTYPES[form.dtype], form, epilogue) as (frame, form, _):
        b, lanes = frame.b, frame.lanes
        with frame.units(form.outer, is_large) as outer:
            start = outer * form.length * form.inner
            whole = form.inner // lanes * lanes
            if isinstance(whole, Value) or whole:
                with b.loop(0, whole, lanes) as at:
                    _scan(frame, form, start + at, lanes)
            with b.loop(whole, form.inner) as at:
                _scan(frame, form, start if is_one(form.inner) else start + at, 1)
    return frame.info


def _scan(frame: Frame, form: Scan, start: Int, lanes: int) -> None:
    """Emit the scans of `lanes` adjacent lines. Floats accumulate in float64, as in eager."""
    b, element = frame.b, frame.element
    source, target = (frame.operand(number) + start for number in range(2))
    if form.name in ("cumsum", "cumprod"):
        wide = f64 if element.is_float else element
        total = b.variable(int(form.name == "cumprod"), wide.vector(lanes))
        with b.loop(form.length) as step:
            x = source.load(step * form.inner, lanes).to(wide)
            total.value = total.value + x if form.name == "cumsum" else total.value * x
            target.store(total.value.to(element), step * form.inner)
        return
    indices = frame.operand(2, i64) + start
    best, place = b.variable(source.load(0, lanes)), b.variable(0, i64.vector(lanes))
    with b.loop(form.length) as step:
        x = source.load(step * form.inner, lanes)
        wins = (x >= best.value if form.name == "cummax" else x <= best.value) | (x != x)
        best.value, place.value = b.select(wins, x, best.value), b.select(wins, step, place.value)
        target.store(best.value, step * form.inner)
        indices.store(place.value, step * form.inner)
