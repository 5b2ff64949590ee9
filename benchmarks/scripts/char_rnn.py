"""A GRU that learns to spell multiplication tables, one character at a time, and then recites."""

import argparse
import random

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=12)
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

WORDS = "zero one two three four five six seven eight nine".split()
BATCH, LENGTH, HIDDEN = 16, 24, 64


def sentence():
    a, b = random.randrange(10), random.randrange(10)
    return f"{WORDS[a]} times {WORDS[b]} is {a * b}. "


text = "".join(sentence() for _ in range(2000))
alphabet = sorted(set(text))
data = torch.tensor([alphabet.index(letter) for letter in text])
data = data[: len(data) // BATCH * BATCH].view(BATCH, -1)


class CharRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(alphabet), 16)
        self.cell = nn.GRUCell(16, HIDDEN)
        self.out = nn.Linear(HIDDEN, len(alphabet))

    def forward(self, letters, hidden):
        hidden = self.cell(self.embed(letters), hidden)
        return self.out(hidden), hidden


@torch.no_grad()
def recite(length):
    letter, hidden = torch.tensor([alphabet.index(".")]), torch.zeros(1, HIDDEN)
    result = ""
    for _ in range(length):
        logits, hidden = model(letter, hidden)
        letter = torch.multinomial(F.softmax(logits / 0.5, dim=1), 1)[0]
        result += alphabet[letter.item()]
    return result.strip()


model = CharRNN()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for epoch in range(args.epochs):
    hidden, losses = torch.zeros(BATCH, HIDDEN), []
    for start in range(0, data.size(1) - LENGTH, LENGTH):
        chunk = data[:, start : start + LENGTH + 1]
        hidden, loss = hidden.detach(), 0
        for t in range(LENGTH):
            logits, hidden = model(chunk[:, t], hidden)
            loss += F.cross_entropy(logits, chunk[:, t + 1]) / LENGTH
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch:2d}  loss {sum(losses) / len(losses):.4f}")
print(recite(90))
