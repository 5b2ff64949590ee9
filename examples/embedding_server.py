"""Serves MiniLM's sentence embeddings over HTTP from many threads, and sends itself traffic.

    POST /embed  {"texts": ["..."]}  gives  {"vectors": [[...]]}
    GET  /stats                      gives  the wrapper's figures

The model is warmed up on the usual requests and then sealed, so no request waits for the compiler,
and an unusual one runs eagerly. With --background it needs no examples: it learns from the traffic,
and compiles on another thread.
"""

import argparse
import contextlib
import dataclasses
import http.client
import json
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import ostinato

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS, MAX_TEXTS, MAX_BYTES = 256, 64, 1 << 20
CLIENTS = 4
#: The traffic is sent again, up to this many times, until this share of it is replayed.
MAX_ROUNDS, ENOUGH = 500, 0.75
WORDS = "a the old red boat town river sleeps under over morning light rain music finds".split()

#: What turns texts into rows of tokens, and a mask that is 0 where a row is padded.
Tokenize = Callable[[list[str]], tuple[Tensor, Tensor]]


class Embedder(nn.Module):
    """The mean of an encoder's outputs over each text's tokens, scaled to length 1."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    @torch.no_grad()  # Grad mode belongs to a thread, so it is set where the call is made.
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((hidden * mask[..., None]).sum(1))


def load(small: bool) -> tuple[nn.Module, Tokenize]:
    if small:
        config = transformers.BertConfig(
            vocab_size=256,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
        )
        return Embedder(transformers.BertModel(config)).eval(), bytes_as_tokens
    tokenizer, lock = transformers.AutoTokenizer.from_pretrained(MODEL), threading.Lock()

    def tokenize(texts: list[str]) -> tuple[Tensor, Tensor]:
        with lock:  # A call stores its options in the tokenizer.
            batch = tokenizer(
                texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
            )
        return batch.input_ids, batch.attention_mask

    return Embedder(transformers.AutoModel.from_pretrained(MODEL)).eval(), tokenize


def bytes_as_tokens(texts: list[str]) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor([1, *text.encode()][:MAX_TOKENS]) for text in texts]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return tokens, (tokens != 0).long()


class Server(ThreadingHTTPServer):
    """Answers each connection on a thread of its own. The threads share one wrapper."""

    request_queue_size = 128

    def __init__(self, address: tuple[str, int], embed: Any, tokenize: Tokenize) -> None:
        super().__init__(address, Handler)
        self.embed, self.tokenize = embed, tokenize


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30  # A client that falls silent does not keep its thread.

    def do_GET(self) -> None:
        if self.path != "/stats":
            return self.answer(404, {"error": "GET /stats, or POST /embed"})
        self.answer(200, dataclasses.asdict(self.server.embed.stats))

    def do_POST(self) -> None:
        if self.path != "/embed":
            return self.answer(404, {"error": "GET /stats, or POST /embed"})
        try:
            texts = self.read_texts()
        except ValueError as error:
            return self.answer(400, {"error": str(error)})
        vectors = self.server.embed(*self.server.tokenize(texts))
        self.answer(200, {"vectors": vectors.tolist()})

    def read_texts(self) -> list[str]:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MAX_BYTES:
            raise ValueError(f"a request has 1 to {MAX_BYTES:,} bytes")
        match json.loads(self.rfile.read(length)):
            case {"texts": [*texts]} if 0 < len(texts) <= MAX_TEXTS:
                if all(isinstance(text, str) for text in texts):
                    return texts
        raise ValueError(f"`texts` is a list of 1 to {MAX_TEXTS} strings")

    def answer(self, status: int, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *args: Any) -> None:
        """Print no line for each request."""


@contextlib.contextmanager
def serving(embed: Any, tokenize: Tokenize) -> Iterator[int]:
    """Serve on a free port of this machine while the block runs, and give that port."""
    with Server(("127.0.0.1", 0), embed, tokenize) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def ask(port: int, path: str, content: Any = None) -> dict[str, Any]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        if content is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(content))
        return json.load(connection.getresponse())


def sentence(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def warm_up_examples(tokenize: Tokenize) -> list[tuple[Tensor, Tensor]]:
    """Single queries and padded batches, from the shortest that is expected to the longest."""
    requests = [[3], [10], [24], [3, 8], [5, 24, 9], [4, 9, 16, 7, 12, 20]]
    return [tokenize([sentence(words) for words in request]) for request in requests]


def traffic(count: int) -> list[list[str]]:
    """Mostly single queries and some batches, with two kinds of request that nobody foresaw."""
    requests = [
        [sentence(words) for words in random.sample(range(3, 25), random.choice([1] * 8 + [2, 5]))]
        for _ in range(count)
    ]
    for at in range(count // 3, count, count // 4):
        requests[at] = [sentence(12)] * 3  # With no padding, transformers takes another branch.
        requests[at + 1] = [sentence(120)]  # This is far longer than any example.
    return requests


def send_all(port: int, requests: list[list[str]]) -> tuple[list[Tensor], float]:
    """Send requests from several threads. Return the answers, and the share that was replayed."""

    def send(texts: list[str]) -> tuple[Tensor, float]:
        began = time.perf_counter()
        vectors = ask(port, "/embed", {"texts": texts})["vectors"]
        return torch.tensor(vectors), time.perf_counter() - began

    before = ask(port, "/stats")
    with ThreadPoolExecutor(CLIENTS) as clients:
        answers, seconds = zip(*clients.map(send, requests))
    after = ask(port, "/stats")
    replays, recordings = (after[key] - before[key] for key in ("replays", "recordings"))
    median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(
        f"{len(requests)} requests: {replays} replayed and {recordings} recorded. "
        f"The median took {median:.1f} ms, and the worst {worst:.1f} ms."
    )
    return list(answers), replays / len(requests)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="use a tiny model of random weights")
    parser.add_argument("--background", action="store_true", help="compile while serving")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    random.seed(0)
    model, tokenize = load(options.small)

    embed = ostinato.jit(model, background=options.background)
    if not options.background:
        print(ostinato.warm_up(embed, warm_up_examples(tokenize)), end="\n\n")
        ostinato.seal(embed)

    requests = traffic(40 if options.small else 400)
    expected, gap = torch.cat([model(*tokenize(texts)) for texts in requests]), 0.0
    with serving(embed, tokenize) as port:
        # In the background, how soon it replays depends on timing.
        for _ in range(MAX_ROUNDS if options.background else 1):
            answers, replayed = send_all(port, requests)
            gap = max((torch.cat(answers) - expected).abs().max().item(), gap)
            if replayed >= ENOUGH:
                break
        for reason, calls in ask(port, "/stats")["eager_calls_by_reason"].items():
            print(f"  {calls} ran eagerly: {reason}")
    print(f"The vectors differ from eager's by at most {gap:.1e}.")
    return 0 if gap < 1e-5 and replayed >= ENOUGH else 1


if __name__ == "__main__":
    sys.exit(main())
