"""Compiles Triton sources for an H100, which needs no GPU but a process without the interpreter.

It reads a JSON list of `[text, pointer types]` and prints how many it made machine code of.
"""

import importlib.util
import json
import pathlib
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def main():
    job = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as folder:
        for index, (text, pointers) in enumerate(job["kernels"]):
            path = pathlib.Path(folder, f"kernel{index}.py")
            path.write_text(text)
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            source = ASTSource(module.kernel, dict(zip(module.kernel.arg_names, pointers)))
            built = triton.compile(source, GPUTarget("cuda", 90, 32), job["options"])
            assert built.asm["cubin"] and ".target sm_90" in built.asm["ptx"]
    print(len(job["kernels"]))


if __name__ == "__main__":
    main()
