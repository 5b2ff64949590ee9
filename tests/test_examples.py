"""Each example at its small size. Its status says whether it replayed and agreed with eager."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.filterwarnings("error::ostinato.EagerWarning")
@pytest.mark.parametrize("name", ["ppo", "pinn", "embeddings", "generate", "deploy", "sweep"])
def test_example(name):
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](["--small"]) == 0
