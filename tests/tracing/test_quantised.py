"""A dynamically quantised model is traced, frozen and saved, and multiplies bytes natively."""

import dataclasses
import io

import pytest
import torch
from support.traces import needs_torchscript, reloaded, traced
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

import ostinato

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*quantiz"),
    pytest.mark.skipif(torch.backends.quantized.engine == "qnnpack", reason="it takes 8 bits"),
]


def quantised(*layers, config=quantization.default_dynamic_qconfig):
    return quantization.quantize_dynamic(nn.Sequential(*layers).eval(), {nn.Linear: config})


def is_native(trace):
    return trace.stats.replays and "0 ATen calls" in trace.explain()


@pytest.mark.parametrize("prepare", [lambda t: t, ostinato.freeze, reloaded])
def test_a_model_at_any_batch(prepare):
    model = quantised(nn.Linear(37, 70), nn.ReLU(), nn.Linear(70, 3, bias=False))
    trace = prepare(traced(model, torch.randn(2, 5, 37)))
    for sizes in [(2, 5), (1, 1), (3, 47)]:
        x = torch.randn(*sizes, 37)
        assert_close(trace(x), model(x))
    assert is_native(trace) and not trace.stats.eager_calls


@pytest.mark.parametrize("isa", ["avx512", "avx2", "generic"])
@pytest.mark.parametrize("sizes", [(1, 2, 17), (3, 1, 4), (7, 131, 5), (70, 64, 100)])
def test_the_extremes_of_both_operands_at_each_width(isa, sizes, monkeypatch):
    monkeypatch.setenv("OSTINATO_ISA", isa)
    rows, depth, columns = sizes
    layer = nn.Linear(depth, columns)
    layer.weight.data = layer.weight.sign() * torch.rand(columns, 1)
    model = quantised(layer, config=quantization.per_channel_dynamic_qconfig)
    x = torch.randn(rows, depth).sign() + 0.5
    frozen = ostinato.freeze(traced(model, x, dynamic=False))
    assert_close(frozen(x), model(x))
    assert is_native(frozen)


@pytest.mark.parametrize("features", ["+avx512f,+avx512bw", "+avx512f,+avx512bw,+avx512vnni"])
def test_the_kernel_assembles_for_processors_with_byte_products(features):
    import llvmlite.binding as llvm

    from ostinato.cpu import byte_product, target
    from ostinato.cpu.builder import Module, i8, i32, pointer, void

    wide = dataclasses.replace(target.current(), vector_bits=512, features=features)
    module = Module(wide)
    with module.function("step", void, [pointer(i32), pointer(i8)]) as b:
        sums, given = b.args
        sums.store(
            byte_product._add_products(sums.load(0, 16), given.load(0, 64), given.load(64, 64))
        )
    text = "\n".join([*module.source.declarations.values(), *module.source.definitions.values()])
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    assembly = machine.emit_assembly(llvm.parse_assembly(text))
    assert ("vpdpbusd" if "vnni" in features else "vpmaddubsw") in assembly


def test_values_that_are_left_to_torchs_kernel():
    model = quantised(nn.Linear(37, 9))
    frozen = ostinato.freeze(traced(model, torch.randn(2, 37)))
    for scale in (1e-4, 1e-42, 0):
        x = torch.randn(2, 37) * scale
        assert_close(frozen(x), model(x))


def test_a_weight_with_a_zero_point_and_a_fused_relu():
    weight = torch.quantize_per_tensor(torch.randn(6, 16), 0.03, 9, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weight, torch.randn(6))

    def layer(x):
        return torch.ops.quantized.linear_relu_dynamic(x, packed, True)

    trace, x = reloaded(traced(layer, torch.randn(3, 16))), torch.randn(5, 16)
    assert_close(trace(x), layer(x))
    assert is_native(trace)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_torchscript_file(is_frozen):
    model = quantised(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    scripted = torch.jit.script(model)
    torch.jit.save(torch.jit.freeze(scripted) if is_frozen else scripted, file := io.BytesIO())
    trace = ostinato.trace(torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(2, 8))
    x = torch.randn(5, 8)
    assert_close(trace(x), model(x))


def test_a_layer_of_another_kind_is_refused_at_its_line():
    halves = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)), dtype=torch.float16)
    with pytest.raises(ostinato.TraceError, match=r"ScriptObject(.|\n)*test_quantised\.py"):
        ostinato.trace(halves, torch.randn(2, 4))
