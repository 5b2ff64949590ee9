"""Functions to make pages of."""

import runpy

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
