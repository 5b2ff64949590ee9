"""Turns a trace's contents into the members of an archive, and back."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ostinato.export import tensors
from ostinato.export.blocks import write_blocks
from ostinato.export.conditions import Case, Condition, is_about
from ostinato.export.container import FORMAT, MANIFEST, MAX_MANIFEST, TENSORS, Members, sealed
from ostinato.export.contents import Contents, method_of
from ostinato.export.devices import on_device
from ostinato.export.errors import TraceError
from ostinato.export.fields import field, items, need
from ostinato.export.files import Target, write_whole
from ostinato.export.frozen import state_of
from ostinato.export.manifest import holds_digest, traced_from_json, traced_to_json
from ostinato.export.privacy import for_sharing
from ostinato.export.soundness import require_sound
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Type
from ostinato.ir.parser import parse
from ostinato.replay.philox import Philox

#: The limit on the text of all graphs, in bytes.
MAX_GRAPHS = 64 << 20
MAX_NAME_PARTS = 64


def write_archive(
    contents: Contents, target: Target, extra: Mapping[str, str | bytes], source: bool
) -> None:
    """Write the same bytes for the same contents, in the earliest version that can hold them."""
    traced_graphs = {}
    for name, traced in contents.traced_graphs.items():
        try:
            require_sound(traced)
            shared = for_sharing(_without_outsiders(traced, contents), source)
            need(parse(str(shared.graph)) == traced.graph, "its graph does not read back")
            traced_graphs[name] = shared
        except ValueError as error:
            reraise_interrupt(error)
            if name == method_of(name):  # Without a variant, a loaded trace refuses that mode.
                raise TraceError(f"`{name}` cannot be saved: {error}") from None
    if not all(type(k) is str and isinstance(v, str | bytes) for k, v in extra.items()):
        raise TypeError("_extra_files maps names to strings or bytes")
    entries, blocks = tensors.pack(contents.tensors, traced_graphs.values())
    has_digests = any(holds_digest(tree) for p in traced_graphs.values() for _, tree in p.arguments)
    rng, conditions = contents.rng, [each for p in traced_graphs.values() for each in p.cases[0]]
    manifest = {
        "format": FORMAT,
        "version": 3 if contents.weights else 2 if has_digests else 1,
        "name": contents.name,
        "methods": [{"name": name} | traced_to_json(p) for name, p in traced_graphs.items()],
        "tensors": entries,
        "modules": contents.modules,
        "modes": {c.operands[0]: c.answer for c in conditions if c.question == "training"},
        "rng": {"seed": rng.seed, "offset": rng.offset} if isinstance(rng, Philox) else rng,
        "extra": list(extra),
    }
    graphs = [_encoded(f"{traced.graph}\n") for traced in traced_graphs.values()]
    members = {MANIFEST: json.dumps(manifest, indent=1).encode()}
    if len(members[MANIFEST]) > MAX_MANIFEST or sum(map(len, graphs)) > MAX_GRAPHS:
        raise TraceError("the trace is too large for an archive; trace a smaller part")
    members |= {f"graphs/{at}.txt": text for at, text in enumerate(graphs)}
    members |= {f"extra/{at}": _encoded(data) for at, data in enumerate(extra.values())}
    write_whole(target, sealed({**members, TENSORS: write_blocks(blocks)}))


def _without_outsiders(traced: TracedGraph, contents: Contents) -> TracedGraph:
    """Return `traced` with the modules outside the trace fixed in their first traced modes."""

    def split(case: Case) -> tuple[set[Condition], Case]:
        outer = {c for c in case if is_about(c, contents.outsiders)}
        return outer, tuple(each for each in case if each not in outer)

    first = split(traced.cases[0])[0]
    cases = [inner for outer, inner in map(split, traced.cases) if outer <= first]
    return replace(traced, cases=tuple(dict.fromkeys(cases)))


@torch.inference_mode(False)
def read_archive(
    members: Members, device: torch.device | None
) -> tuple[Contents, dict[str, bytes]]:
    """Return an archive's contents and its extra files. Raise `ValueError` if it is not sound."""
    manifest = members.manifest
    methods = items(manifest.get("methods"), dict)
    texts = [members.read(f"graphs/{at}.txt") for at in range(len(methods))]
    need(sum(map(len, texts)) <= MAX_GRAPHS, "its graphs are too large")
    modules = _flags(manifest, "modules")
    # A file without cases may have been saved after a change of mode, which its trace ignored.
    modes = dict(pair for pair in _flags(manifest, "modes").items() if pair in modules.items())
    traced_graphs: dict[str, TracedGraph] = {}
    for method, text in zip(methods, texts):
        traced = traced_from_json(method, parse(text.decode()), modes)
        require_sound(traced)
        traced_graphs[field(method, "name", str)] = on_device(traced, device) if device else traced
    need(
        set(map(method_of, traced_graphs)) <= traced_graphs.keys(), "a variant belongs to no method"
    )
    need(methods and len(traced_graphs) == len(methods), "its methods are missing or repeated")
    named = tensors.unpack(manifest.get("tensors"), members.blocks, device)
    _require_names(named, modules)
    rng = _rng(manifest.get("rng"))
    for traced in traced_graphs.values():
        need(set(traced.state) <= named.keys(), "a tensor that its graph uses is missing")
        _require_weights(traced, named)
        read = {c.operands[0] for case in traced.cases for c in case if c.question == "training"}
        need(read <= modules.keys(), "a module whose mode it reads is missing")
        need(traced.philox == isinstance(rng, Philox) or rng == "philox", "it has the wrong rng")
    names = items(manifest.get("extra"), str)
    extra = {name: members.read(f"extra/{at}") for at, name in enumerate(names)}
    return Contents(field(manifest, "name", str), traced_graphs, named, modules, rng), extra


def _flags(manifest: Mapping[str, Any], name: str) -> dict[str, bool]:
    found = field(manifest, name, dict)
    items(list(found.values()), bool)
    return found


def _require_names(named: Mapping[str, Any], modules: Mapping[str, bool]) -> None:
    need("" in modules, "its module is missing")
    for path in (*named, *filter(None, modules)):
        parts = path.split(".")
        need(all(parts) and len(parts) <= MAX_NAME_PARTS, "a name is malformed")
        need(path.rpartition(".")[0] in modules, "a name belongs to no module")
    need(not named.keys() & modules.keys(), "a tensor has the name of a module")


def _require_weights(traced: TracedGraph, named: tensors.Named) -> None:
    """Test here what a call tests of other tensors, since no call looks at a frozen weight."""
    written = traced.graph.written_roots()
    for value, name in state_of(traced).items():
        role, tensor = named[name]
        fits = Type.of(tensor) == value.type and not tensor.requires_grad and value not in written
        need(role != "frozen" or fits, "a frozen weight does not suit its graph")


def _rng(found: Any) -> Philox | str | None:
    if type(found) is dict:
        return Philox(field(found, "seed", int), field(found, "offset", int))
    need(found in (None, "eager", "philox"), "its rng is unknown")
    return found


def _encoded(data: str | bytes) -> bytes:
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data
