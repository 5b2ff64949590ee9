"""The nodes of one recording as they arrive, and the first reason why it cannot be replayed."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ostinato.diagnostics import Refusal, Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.prims import Prim
from ostinato.record.sources import model_line, user_line

MAX_OPERATORS = 200_000

_log = logging.getLogger("ostinato")


class Tape:
    """The real call goes on whatever happens here: a refusal or a fault only stops the tape."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.refusal: Refusal | None = None
        self.open = True
        #: True while the recorder's own code runs, which must not be taken for the user's.
        self.busy = False
        self.operators = 0
        #: Number inputs whose exact value the program turned out to depend on.
        self.pinned: set[Value] = set()
        self.number_inputs: set[Value] = set()
        self._thread = threading.get_ident()

    @property
    def live(self) -> bool:
        """Whether what this thread does now belongs on the tape."""
        return self.open and threading.get_ident() == self._thread

    def refuse(self, reason: str, advice: str = "") -> None:
        self._stop(Refusal(reason, user_line(), advice))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Run the recorder's own code, whose failures must not reach the user's."""
        was, self.busy = self.busy, True
        try:
            yield
        except Unsupported as error:
            found = error.refusal
            self._stop(Refusal(found.reason, found.source or user_line(), found.advice))
        except Exception as error:
            _log.debug("the recorder failed", exc_info=True)
            self.refuse(f"the recorder failed with {error!r}", "Please report this as a bug.")
        finally:
            self.busy = was

    def call(
        self,
        op: Any,
        args: Sequence[Any],
        results: Sequence[Value | None],
        kwargs: dict[str, Any] | None = None,
        writes: Sequence[Value] = (),
    ) -> None:
        self.operators += 1
        if self.operators > MAX_OPERATORS:
            raise Unsupported(
                f"it runs more than {MAX_OPERATORS:,} operators",
                advice="Wrap the body of its loop instead.",
            )
        source, grad = model_line(), torch.is_grad_enabled()
        node = Node(op, tuple(args), tuple(results), kwargs or {}, source, tuple(writes), grad)
        self.nodes.append(node)

    def prim(self, op: Prim, result: Type, *args: Any) -> Value:
        value = Value(result)
        self.nodes.append(Node(op, args, (value,), source=model_line()))
        return value

    def check(self, condition: Value, what: str) -> None:
        self.nodes.append(Node(prims.check, (condition, what), (), source=model_line()))

    def _stop(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        self.open = False
