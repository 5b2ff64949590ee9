"""One self-contained HTML page about a wrapped function."""

import base64
import hashlib
import html
import json
import string
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from ostinato.replay.cache import Cache
from ostinato.report.page.contents import contents


def page(cache: Cache, as_cached: Callable[..., Any], calls: Sequence[Any]) -> str:
    """Return the page. The user's text goes in as JSON, which the script shows only as text."""
    files = resources.files(__name__)
    names = "page.html", "page.css", "lists.js", "page.js"
    template, style, *scripts = (files.joinpath(name).read_text("utf-8") for name in names)
    script = "\n".join(scripts)
    # With no "<", nothing in the data can end its element or begin a comment.
    shown = contents(cache, as_cached, calls)
    data = json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return string.Template(template).substitute(
        style=style, script=script, digest=digest, data=data
    )


def framed(page: str) -> str:
    """Return the page in a frame, so that a notebook's styles and scripts do not mix with it."""
    return (
        '<iframe sandbox="allow-scripts" title="ostinato" '
        f'style="width:100%;height:820px;border:0" srcdoc="{html.escape(page)}"></iframe>'
    )
