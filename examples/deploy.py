"""Traces a model, saves it, loads it without its class, and runs it in ONNX Runtime."""

import argparse
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

import ostinato


class Classifier(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x).relu()
        return self.head(x.mean((2, 3)))


@torch.no_grad()
def deploy(model: nn.Module, folder: Path) -> float:
    """The largest difference from the model, at a batch size that was never traced."""
    example, other, unseen = (torch.randn(batch, 3, 32, 32) for batch in (2, 3, 5))
    traced = ostinato.trace(model, (example,), check_inputs=[(other,)], dynamic={"images": [0]})
    print(traced.code)

    traced.save(folder / "classifier.ost")
    loaded = ostinato.load(folder / "classifier.ost")
    loaded.export_onnx(folder / "classifier.onnx")
    session = onnxruntime.InferenceSession(folder / "classifier.onnx")
    results = {
        "the trace": traced(unseen),
        "the loaded archive": loaded(unseen),
        "ONNX Runtime": torch.from_numpy(session.run(None, {"images": unseen.numpy()})[0]),
    }
    gaps = {name: (found - model(unseen)).abs().max().item() for name, found in results.items()}
    for name, gap in gaps.items():
        print(f"{name:20}differs from the model by {gap:.1e}")

    try:
        loaded(torch.randn(5, 3, 64, 64))
    except ostinato.TraceInputError as error:
        print(f"\nOnly the batch size was left free, so larger images are refused:\n{error}")
    return max(gaps.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a tiny model")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the two files there")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    model = (Classifier(4, 1) if options.small else Classifier(32, 4)).eval()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        return 0 if deploy(model, folder) < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
