"""Runs commands in this process, in a folder of their own."""

import json
import sys
from dataclasses import dataclass

import pytest

from ostinato.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed_with(self, words):
        (line,) = self.err.splitlines()
        return self.status == 2 and line.startswith("ostinato: ") and words in line


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as leaving:
            status = leaving.code
        return Result(status, *capsys.readouterr())

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
