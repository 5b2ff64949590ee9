"""`ostinato cache` and `ostinato doctor`."""

import argparse
import importlib.metadata
import platform
import warnings
from typing import Any

import torch
from torch import nn

from ostinato import against_eager, config
from ostinato.cli.result import FOUND_A_FAULT, OK, CommandResult, progress
from ostinato.cpu import cache as disk
from ostinato.cpu import symbols, target
from ostinato.diagnostics import EagerWarning, Unsupported
from ostinato.report.table import table
from ostinato.runtime import threads

_PACKAGES = ("ostinato", "torch", "llvmlite", "numpy")
_OPTIONAL = ("onnx", "onnxruntime", "onnxscript", "triton")
_FEATURES = ("sse4.2", "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "neon")
#: What every replay calls in libtorch. The self-test meets the rest.
_SYMBOLS = (
    "aoti_torch_empty_strided",
    "aoti_torch__reinterpret_tensor",
    "aoti_torch_get_data_ptr",
    "aoti_torch_delete_tensor_object",
    "aoti_torch_grad_mode_is_enabled",
    "aoti_torch_grad_mode_set_enabled",
)


def cache(options: argparse.Namespace) -> CommandResult:
    folder, sizes = config.cache_folder(), disk.entries()
    count, size = len(sizes), sum(sizes.values())
    data = {"folder": folder and str(folder), "entries": count, "bytes": size}
    if folder is None:
        return CommandResult("The cache on disk is off.", data)
    amount = f"{count:,} {'entry' if count == 1 else 'entries'} of {size / 2**20:.1f} MiB"
    if options.action == "info":
        text = f"{folder} holds {amount}; the limit is {disk.LIMIT_BYTES >> 20} MiB."
        return CommandResult(text, data | {"limit_bytes": disk.LIMIT_BYTES})
    for path in sizes:
        path.unlink(missing_ok=True)
    return CommandResult(f"Removed {amount} from {folder}.", data)


def doctor(options: argparse.Namespace) -> CommandResult:
    with progress("running the self-test"):
        problem = _self_test()
    data: dict[str, Any] = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: version(name) for name in (*_PACKAGES, *_OPTIONAL)},
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "thread_pool": threads.has_pool(),
        "gpus": torch.cuda.device_count(),
        "symbols": {name: symbols.find(name) is not None for name in _SYMBOLS},
        "cache": str(config.cache_folder() or "") or None,
        "environment": config.variables(),
        "ok": not problem,
        "problem": problem or None,
    }
    missing = [name for name, is_there in data["symbols"].items() if not is_there]
    pool = "" if data["thread_pool"] else ", but torch exports no pool, so kernels use one"
    rows = [
        ("python", f"{data['python']} on {data['platform']}"),
        *((name, found or "not installed") for name, found in data["packages"].items()),
        ("processor", data["processor"]["summary"]),
        ("threads", f"{data['threads']}{pool}"),
        ("GPUs", data["gpus"]),
        ("libtorch", f"lacks {', '.join(missing)}" if missing else "has the symbols needed"),
        ("cache", data["cache"] or "off"),
        *data["environment"].items(),
        ("self-test", f"FAILED\n\n{problem}" if problem else "passed"),
    ]
    return CommandResult("\n".join(table(rows, "< <")), data, FOUND_A_FAULT if problem else OK)


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor() -> dict[str, Any]:
    try:
        found = target.current()
    except (Unsupported, RuntimeError) as error:
        return {"summary": f"unknown: {error}"}
    features = [name for name in _FEATURES if found.has(name)]
    summary = f"{found.cpu}, {found.isa} code ({' '.join(features)})"
    return {"summary": summary, "name": found.cpu, "isa": found.isa, "features": features}


def _self_test() -> str:
    """Replay products, fused loops, draws and a backward. Return what went wrong, or ""."""
    # Only torch's modules, since the recorder does not watch this package's own functions.
    layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Dropout(0.2), nn.Linear(32, 4)
    model, inputs = nn.Sequential(*layers), [(torch.randn(8, 16),)]
    with warnings.catch_warnings(action="ignore", category=EagerWarning):
        return against_eager.replay_problem(
            model, inputs, against_eager.TOLERANCE, must_replay=True
        )
