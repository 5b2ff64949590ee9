"""Writes text with distilgpt2 a token at a time, eagerly and replayed.

A cache of fixed size keeps every step the same, so the model and the sampling are one replay.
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

MODEL, PROMPT = "distilbert/distilgpt2", "The orchestra played the same four bars until"
TEMPERATURE, CHOICES = 0.8, 40


def generate(
    model: Any, prompt: Tensor, length: int, wrap: Callable[[Any], Any]
) -> tuple[list[int], list[float], Any]:
    """The new tokens, the seconds that each after the first took, and the step."""
    torch.manual_seed(0)
    cache = transformers.StaticCache(model.config, max_cache_len=prompt.shape[1] + length)

    @torch.no_grad()
    def follow(tokens: Tensor) -> Tensor:
        logits = model(tokens, cache=cache, use_cache=True).logits[:, -1]
        scores, candidates = logits.topk(CHOICES)
        return candidates.gather(1, torch.multinomial((scores / TEMPERATURE).softmax(1), 1))

    step, tokens, seconds = wrap(follow), [follow(prompt)], []
    while len(tokens) < length:
        began = time.perf_counter()
        tokens.append(step(tokens[-1]))
        seconds.append(time.perf_counter() - began)
    return [int(token) for token in tokens], seconds, step


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a tiny model of random weights")
    torch.manual_seed(0)
    if parser.parse_args(argv).small:
        sizes = {"vocab_size": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model, length = transformers.GPT2LMHeadModel(config).eval(), 12
        prompt, spell = torch.tensor([list(PROMPT.encode())]), lambda ids: f" {bytes(ids)!r}"
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model, length = transformers.AutoModelForCausalLM.from_pretrained(MODEL), 80
        prompt, spell = tokenizer(PROMPT, return_tensors="pt").input_ids, tokenizer.decode

    expected, slow, _ = generate(model, prompt, length, lambda step: step)
    tokens, fast, step = generate(model, prompt, length, ostinato.jit)
    print(f"{PROMPT}{spell(tokens)}\n")
    eager, replayed = (statistics.median(seconds) * 1e3 for seconds in (slow, fast))
    print(f"A token takes {eager:.2f} ms eagerly and {replayed:.2f} ms replayed.")
    print(f"{step.stats.replays} of {length} tokens were replayed.")
    print(f"Recording and compiling took {sum(fast) - replayed * len(fast) / 1e3:.1f} s.")
    print(f"From the same seed, eager writes {'the same' if tokens == expected else 'other'} text.")
    return 0 if tokens == expected and step.stats.replays else 1


if __name__ == "__main__":
    sys.exit(main())
