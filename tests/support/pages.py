"""Functions to make pages of."""

import runpy
import time
import warnings

import torch

import ostinato

HOSTILE = '</script><!--<script>"><img src=x onerror=alert(1)>$data &amp;'


def warmed(fn, *args):
    wrapper = ostinato.jit(fn)
    for _ in range(5):
        wrapper(*args)
    return wrapper


def hostile_function(folder):
    """Markup is in its name, its file's name, its source and a guard."""
    path = folder / "<img src=x>.py"
    path.write_text(f"def f(x, text):\n    return x * len(text)  # {HOSTILE}\n")
    function = runpy.run_path(str(path))["f"]
    function.__name__ = HOSTILE
    return function


def in_regions():
    """A wrapper that has replayed in two regions, the first of which guards a string."""

    def split(x, word):
        y = (x @ x).tanh() * len(word)
        y = y.softmax(1)
        print(end="")
        time.sleep(0 * len("unguarded"))
        return y.sin().cumsum(0) + 1

    wrapper = ostinato.jit(split)
    with warnings.catch_warnings(action="ignore", category=ostinato.EagerWarning):
        for _ in range(16):
            wrapper(torch.ones(4, 4), "hunter2")
    return wrapper
