"""What an archive must not show."""

import io
import pathlib

import pytest
import torch
from support.traces import line_of, reloaded, traced

import ostinato
from ostinato import TraceError, TraceInputError


def saved(trace, **options):
    buffer = io.BytesIO()
    ostinato.save(trace, buffer, **options)
    return buffer.getvalue()


def project(x):
    return x @ torch.ones(4, 2)  # a private remark


def test_an_archive_names_lines_and_holds_their_text_only_on_request():
    made = traced(project, torch.ones(3, 4))
    for source in (False, True):
        data = saved(made, source=source)
        assert (b"a private remark" in data) == source
        for file in (__file__, ostinato.__file__, torch.__file__):
            assert str(pathlib.Path(file).parent).encode() not in data
        with pytest.raises(TraceInputError, match=f"test_privacy.py:{line_of(project)}"):
            ostinato.load(io.BytesIO(data))(torch.ones(3, 5))
    assert saved(reloaded(made, source=True)) == saved(made)


def test_the_source_in_an_old_file_is_kept_and_not_passed_on():
    old = ostinato.load(pathlib.Path(__file__).with_name("version_1.ost"))
    assert "self.calls += 1" in str(old.graph)
    assert b"self.calls += 1" in saved(old, source=True)
    assert b"self.calls += 1" not in saved(old)


def test_text_among_the_arguments_is_checked_and_not_shown():
    x, options = torch.ones(2), {"token": "hunter2", "folder": ["/home/me/data"]}
    made = traced(lambda x, options: x * len(options["token"]), x, options, dynamic=False)
    data = saved(made, source=True)
    assert b"hunter2" not in data
    assert b"/home/me" not in data
    loaded = ostinato.load(io.BytesIO(data))
    assert saved(loaded, source=True) == data
    assert loaded(x, options).tolist() == [7, 7]
    for other in ("hunter3", 7):
        with pytest.raises(TraceInputError, match="the text that it was traced with"):
            loaded(x, options | {"token": other})


@pytest.mark.parametrize("text", ["read from /home/me/data", "C:\\Users\\me", "a swordfish-42"])
def test_private_text_that_a_trace_needs_is_not_saved(text, monkeypatch):
    monkeypatch.setenv("PASSWORD", "swordfish-42")
    for program in (lambda x: (x, text), lambda x: {text: x}):
        with pytest.raises(TraceError, match="path or a value of the environment"):
            saved(traced(program, torch.ones(2), dynamic=False))


def test_other_text_among_the_results_is_kept():
    made = traced(lambda x: {"loss/train/mean": (x, "a/b")}, torch.ones(2), dynamic=False)
    assert reloaded(made)(torch.ones(2))["loss/train/mean"][1] == "a/b"
