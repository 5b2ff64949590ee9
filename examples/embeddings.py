"""Searches sentences by meaning with MiniLM, eagerly and replayed.

Sentences come one at a time and are not padded. From the third length on, one program serves all.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import ostinato

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I make my neural network train faster?"
SENTENCES = [
    "The bread needs another hour to rise.",
    "Fusing small operators cuts the time that a model spends on each training step.",
    "Cellos are tuned in fifths.",
    "A cold front will bring rain to the coast by Thursday evening.",
    "She missed the last train home.",
    "Otters float.",
    "The museum is closed on Mondays, and on public holidays it opens at noon.",
    "Plant the bulbs before the first frost.",
]


def load(small: bool) -> tuple[Any, Callable[[str], Tensor]]:
    """The model, and what turns a sentence into a batch of one row of tokens."""
    if small:
        config = transformers.BertConfig(
            vocab_size=256,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
        )
        return transformers.BertModel(config).eval(), lambda s: torch.tensor([list(s.encode())])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    return model, lambda sentence: tokenizer(sentence, return_tensors="pt").input_ids


def timed(embed: Callable[[Tensor], Tensor], rows: list[Tensor]) -> tuple[Tensor, float]:
    began = time.perf_counter()
    vectors = torch.cat([embed(tokens) for tokens in rows])
    return vectors, time.perf_counter() - began


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a tiny model of random weights")
    small = parser.parse_args(argv).small
    torch.manual_seed(0)
    model, tokenize = load(small)

    @torch.no_grad()
    def embed(tokens: Tensor) -> Tensor:
        return torch.nn.functional.normalize(model(tokens).last_hidden_state.mean(1))

    fast = ostinato.jit(embed)
    rows = [tokenize(sentence) for sentence in (QUESTION, *SENTENCES)]
    start_up = sum(timed(fast, rows)[1] for _ in range(2))
    before = fast.stats.replays
    rounds = [(timed(embed, rows), timed(fast, rows)) for _ in range(1 if small else 10)]
    (expected, _), (vectors, _) = rounds[-1]

    print(QUESTION)
    for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES))[:-4:-1]:
        print(f"  {score:5.2f}  {sentence}")
    slow, quick = (statistics.median(s for _, s in runs) / len(rows) for runs in zip(*rounds))
    gap, lengths = (vectors - expected).abs().max().item(), {row.shape[1] for row in rows}
    print(f"\nA sentence takes {slow * 1e3:.2f} ms eagerly and {quick * 1e3:.2f} ms replayed.")
    print(f"The vectors differ by at most {gap:.1e}.")
    print(f"Compiles for {len(lengths)} lengths: {fast.stats.compiles + fast.stats.cache_hits}.")
    print(f"The first two passes, which record and compile, took {start_up:.1f} s.")
    return 0 if gap < 1e-5 and fast.stats.replays - before == len(rounds) * len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
