"""Each example at its small size. Its status says whether it replayed and agreed with eager."""

import runpy
from pathlib import Path

import pytest

from ostinato.replay import background

EXAMPLES = Path(__file__).parent.parent / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.filterwarnings("error::ostinato.EagerWarning")
@pytest.mark.parametrize(
    "command",
    [
        *("ppo", "pinn", "embeddings", "generate", "deploy", "sweep", "stream_filter"),
        *("embedding_server", "embedding_server --background"),
    ],
)
def test_example(command):
    name, *options = command.split()
    assert load(name)["main"](["--small", *options]) == 0
    background.finish()


def test_the_server_answers_a_bad_request_with_its_reason():
    example = load("embedding_server")
    with example["serving"](*example["load"](small=True)) as port:
        for content in ({"texts": []}, {"texts": "one"}, {"texts": [1]}, ["one"]):
            assert "list of 1 to 64 strings" in example["ask"](port, "/embed", content)["error"]
        assert "POST /embed" in example["ask"](port, "/")["error"]
        assert len(example["ask"](port, "/embed", {"texts": ["", "one"]})["vectors"]) == 2
