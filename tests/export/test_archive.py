import contextlib
import io
import json
import os
import pathlib
import pickle
import random
import subprocess
import sys
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
from support.traces import assert_same, damaged, needs_torchscript, reloaded, traced
from torch import nn

import ostinato
from ostinato import ArchiveError, TraceError
from ostinato.export import archive, container
from ostinato.tracing.module import TracedMethod

VERSION_1 = pathlib.Path(__file__).with_name("version_1.ost")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.head.weight = self.embed.weight
        memory = torch.arange(40.0)
        self.register_buffer("columns", memory[4:36].view(8, 4).t()[:, ::2])
        self.register_buffer("row", memory[8:12], persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("phase", torch.tensor([1j], dtype=torch.complex128))
        self.register_buffer("none", torch.empty(0, 3))
        self.frozen = nn.Parameter(torch.ones(1).expand(4), requires_grad=False)

    def forward(self, ids):
        self.calls += 1
        hidden = (self.embed(ids) @ self.columns / 50 + self.row / 10).tanh() * self.frozen
        return {"logits": self.head(hidden[1:]), "rows": ids.shape[0]}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Tied()


@pytest.fixture(scope="module")
def trace(model):
    return traced(model, torch.tensor([0, 3, 5]))


@pytest.fixture(scope="module")
def data(trace):
    buffer = io.BytesIO()
    ostinato.save(trace, buffer)
    return buffer.getvalue()


def load(data, **options):
    return ostinato.load(io.BytesIO(data), **options)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def resealed(data, name, change):
    """As someone who knows the format would alter it."""
    found = members(data)
    return b"".join(container.sealed(found | {name: change(found[name].decode()).encode()}))


def zipped(found, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as opened:
        for name, contents in found.items():
            opened.writestr(name, contents)
    return buffer.getvalue()


def test_ties_strides_and_roles_are_kept(model, trace, data):
    loaded = load(data)
    assert loaded.graph == trace.graph
    assert reloaded(trace, source=True).code == trace.code
    assert loaded.head.weight is loaded.embed.weight
    assert list(loaded.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), check_stride=True)
    assert [p.requires_grad for p in loaded.parameters()] == [False, True, True]
    loaded.row.zero_()
    assert loaded.columns.sum() == model.columns.sum()
    assert loaded.row.untyped_storage().data_ptr() == loaded.columns.untyped_storage().data_ptr()


def test_the_same_trace_gives_the_same_bytes(data):
    buffer = io.BytesIO()
    load(data).save(buffer)
    assert buffer.getvalue() == data


def test_other_tools_can_read_it(model, data):
    found = members(data)
    assert json.loads(found["manifest.json"])["version"] == 1
    assert found["graphs/0.txt"].startswith(b"graph(%0: i64[s0]")
    weights = safetensors.torch.load(found["tensors.safetensors"])
    assert torch.equal(weights["tensor:head.bias"], model.head.bias)


def test_a_version_1_file_runs_and_trains_without_its_source():
    script = """
import pickle, sys, torch, ostinato
pickle.loads = pickle.load = pickle.Unpickler = torch.load = None
sys.modules["safetensors"] = None
loaded = ostinato.load(sys.argv[1])
assert "ostinato.tracing.recorder" not in sys.modules
ids = torch.tensor([1, 2, 4, 4])
hidden = (loaded.embed.weight[ids] @ loaded.columns / 50 + loaded.row / 10).tanh()
expected = hidden[1:] @ loaded.embed.weight.T + loaded.head.bias
found = loaded(ids)
torch.testing.assert_close(found, {"logits": expected, "rows": 4})
gradients = [torch.autograd.grad(y.sum(), loaded.head.weight) for y in (found["logits"], expected)]
torch.testing.assert_close(*gradients)
assert loaded.columns[0].tolist() == [4, 12, 20, 28] and loaded.calls == 1
"""
    env = os.environ | {"PYTHONPATH": str(pathlib.Path(ostinato.__file__).parents[1])}
    command = [sys.executable, "-c", script, VERSION_1]
    finished = subprocess.run(command, capture_output=True, env=env)
    assert finished.returncode == 0, finished.stderr.decode()


def test_paths_streams_and_extra_files(trace, data, tmp_path):
    class Pipe(io.RawIOBase):
        read = staticmethod(io.BytesIO(data).read)

    ostinato.save(trace, tmp_path / "m.ost", _extra_files={"../notes": "é", "raw": b"\0"})
    extra = {"../notes": "", "absent": ""}
    inside = io.BytesIO(b"header" + data)
    inside.read(6)
    for source in (tmp_path / "m.ost", str(tmp_path / "m.ost"), Pipe(), inside):
        assert ostinato.load(source, _extra_files=extra).graph == trace.graph
    assert extra == {"../notes": "é".encode(), "absent": ""}
    assert os.listdir(tmp_path) == ["m.ost"]


def test_map_location_moves_tensors_and_factories():
    made = traced(lambda x: x * torch.tensor([1.0, 2]) + torch.ones(2), torch.ones(2))
    on_meta = reloaded(made, map_location="meta")
    assert "cpu" not in str(on_meta.graph)
    assert on_meta(torch.ones(2, device="meta")).is_meta


def test_a_file_from_a_gpu_needs_map_location(model, data):
    def to_gpu(text):
        return text.replace('"cpu"', '"cuda:77"').replace("i64[s0]", "i64[s0] on cuda:77")

    from_gpu = resealed(resealed(data, "manifest.json", to_gpu), "graphs/0.txt", to_gpu)
    with pytest.raises(ArchiveError, match="pass map_location"):
        load(from_gpu)
    with torch.no_grad():
        assert_same(load(from_gpu, map_location="cpu"), load(data), torch.tensor([1, 2]))


def test_a_gpus_own_kernels_give_way_on_the_cpu():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2)

    def to_gpu(text):
        text = text.replace("flash_attention_for_cpu", "flash_attention")
        return text.replace("]):", "] on cuda:0):")

    buffer, x = io.BytesIO(), torch.randn(2, 3, 4, 8)
    traced(attend, x, dynamic=False).save(buffer)
    loaded = load(resealed(buffer.getvalue(), "graphs/0.txt", to_gpu), map_location="cpu")
    assert "flash" not in str(loaded.graph)
    assert_same(loaded, attend, x)


def test_a_failed_save_leaves_the_old_file(trace, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "m.ost"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        trace.save(path)
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("m.ost", b"old")]
    with pytest.raises(FileNotFoundError, match="absent"):
        trace.save(tmp_path / "absent" / "m.ost")


def test_what_could_not_be_loaded_is_not_saved():
    own = torch.Generator()
    made = traced(lambda x: torch.rand(2, generator=own), torch.ones(1), dynamic=False)
    with pytest.raises(TraceError, match="Generator of its own"):
        made.save(io.BytesIO())
    with pytest.raises(TypeError, match="not ReLU"):
        ostinato.save(nn.ReLU(), io.BytesIO())


@needs_torchscript
def test_a_torchscript_file_says_how_to_convert_it(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias).view(x.size(0), -1, 1)

    model, x = Scaled(4, 2), torch.randn(3, 4)
    names = {"path": tmp_path / "m.pt", "new_path": tmp_path / "m.ost", "example_inputs": (x,)}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.trace(model, x).save(str(names["path"]))
        with pytest.raises(ArchiveError, match="TorchScript") as caught:
            ostinato.load(names["path"])
        for line in str(caught.value).splitlines()[1:]:
            exec(line.strip(), globals(), names)
    converted = ostinato.load(names["new_path"])
    assert isinstance(converted.weight, nn.Parameter)
    assert_same(converted, model, x)
    assert_same(converted, model, torch.randn(5, 4))


class Marks:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    torch.save(Marks(tmp_path / "mark"), tmp_path / "m.pt")
    with pytest.raises(ArchiveError, match=r"pickle from torch\.save"):
        ostinato.load(tmp_path / "m.pt")
    with pytest.raises(ArchiveError, match="not an archive"):
        load(pickle.dumps(Marks(tmp_path / "mark")))
    assert not (tmp_path / "mark").exists()


def test_every_cut_and_every_changed_byte_is_refused(data):
    for at in [*range(0, len(data), 13), *range(len(data) - 300, len(data))]:
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 0x11]) + data[at + 1 :]):
            with pytest.raises(ArchiveError):
                load(broken)
    with pytest.raises(ArchiveError, match="altered"):
        load(data + b"more")


def test_refusals_say_why(data, monkeypatch):
    found = members(data)
    newer = found["manifest.json"].replace(b'"version": 1', b'"version": 99')
    for broken, complaint in [
        (b"", "empty"),
        (data[:-500], "truncated"),
        (zipped(found), "altered"),
        (zipped(found | {"manifest.json": newer}), "version 99.*newer"),
        (zipped({"manifest.json": b" " * 10**6}, zipfile.ZIP_DEFLATED), "compressed"),
        (zipped({"manifest.json": b"[" * 10**5}), "not JSON"),
        (zipped({"x" * 60000 + str(n): b"" for n in range(20)}), "directory is too large"),
        (zipped({"readme": b""}), "no trace"),
    ]:
        with pytest.raises(ArchiveError, match=complaint):
            load(broken)
    monkeypatch.setattr(archive, "MAX_GRAPHS", 100)
    with pytest.raises(ArchiveError, match="too large"):
        load(data)


@pytest.mark.parametrize(
    "call",
    [
        "%x: u8[1] = aten.from_file.default('data.bin', True, 1)",
        "aten.save.default(%0, 'data.bin')",
        "aten._print.default('text')",
        "aten.manual_seed.default(1)",
        "%x: i64[s0] = aten.set_.source_Storage(%0, None) writes %0",
        "%x: i64[9] = aten.resize_.default(%0, [9]) writes %0",
        "%x: i64[s0] = aten._reshape_alias.default(%0, [s0], [1000])",
        "%x: i64[s0] = _c10d_functional.all_reduce.default(%0, 'sum', '0')",
        "%x: i64[s0] = profiler._record_function_enter.default('name')",
        "%x: i64[s0] = ostinato.python_call.default(0, [%0])",
        "%x: i64[s0] = gather(%0, [1000], 0, [])",
        "%x: u8[5056] = get_rng_state()",
        "%x: i64[s0] = eval('1')",
    ],
)
def test_only_tensor_operators_are_admitted(data, call):
    changed = resealed(data, "graphs/0.txt", lambda t: t.replace("\n  return", f"\n{call}\nreturn"))
    with pytest.raises(ArchiveError, match=r"not an operator on tensors|no trace does|no operator"):
        load(changed)


@pytest.mark.parametrize(
    ("old", "new"),
    [("f32[s0 - 1, 4] in", "f32[s0 + 9, 4] in"), (" + 4 = aten.slice", " + 0 = aten.slice")],
)
def test_a_graph_whose_types_lie_never_runs_natively(data, old, new):
    loaded = load(resealed(data, "graphs/0.txt", lambda text: text.replace(old, new)))
    with torch.no_grad(), pytest.raises(ArchiveError, match="does not give what its graph says"):
        loaded(torch.tensor([1, 2, 3]))
    assert loaded.calls == load(data).calls


def damaged_json(text, seed):
    """One value, anywhere, gives way to another."""
    rng, manifest = random.Random(seed), json.loads(text)
    places, pending = [], [manifest]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], dict | list) else []
    (holder, key), (other, at) = rng.choices(places, k=2)
    odd = [
        None,
        True,
        -1,
        0,
        7,
        2**61,
        2**70,
        0.5,
        "",
        "a.b",
        "training",
        [],
        {},
        [[]],
        {"size": "s9"},
    ]
    holder[key] = json.loads(json.dumps(rng.choice([other[at], rng.choice(odd)])))
    return json.dumps(manifest)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [100, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "damage"), [("manifest.json", damaged_json), ("graphs/0.txt", damaged)]
)
def test_a_forged_archive_is_refused_or_is_a_module(data, name, damage, count):
    refused = 0
    for seed in range(count):
        try:
            loaded = load(resealed(data, name, lambda text, seed=seed: damage(text, seed)))
        except ArchiveError:
            refused += 1
            continue
        for method in loaded._runners:
            compile(TracedMethod(loaded, method).code, "code", "exec")
        assert repr(loaded)
        if count > 100:  # A call may fail as a program's own would, but the process lives.
            with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError, TypeError):
                loaded(torch.tensor([1, 2, 3]))
    assert count // 4 < refused < count
