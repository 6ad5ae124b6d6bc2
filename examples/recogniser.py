"""Trains a tiny recogniser of synthetic speech twice from one start: with lightop's loss, and with the stock one.

It does so for CTC and RNN-T, on PyTorch and Paddle as far as they are installed. PyTorch's stock RNN-T is torchaudio's.
"""

import argparse
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

CLASSES, FEATURES, HIDDEN, BATCH = 12, 16, 48, 16
BLANK, MOST_LABELS, NOISE, LEARNING_RATE = 0, 6, 0.5, 0.01
TOLERANCE = 1e-3  # between the curves, relative. Rounding differences compound from step to step
SOUNDS = np.random.default_rng(0).standard_normal((CLASSES, FEATURES))  # the blank's is silence

Loss = Callable[..., Any]


class Batch(NamedTuple):
    features: Any  # each frame beside the one before it
    history: Any  # the blank, and then the targets
    targets: Any
    frames: Any
    lengths: Any


def speak(seed: int, size: int = BATCH) -> Batch:
    """Each label sounds for two to four frames, after a frame of silence."""
    rng = np.random.default_rng(seed)
    said = [rng.integers(1, CLASSES, rng.integers(1, MOST_LABELS + 1)) for _ in range(size)]
    heard = [[sound for label in labels for sound in [BLANK, *[label] * rng.integers(2, 5)]] for labels in said]

    def padded(rows: list[Any]) -> Any:
        return np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows], np.int32)

    sounds = SOUNDS[np.pad(padded(heard), [(0, 0), (1, 0)])]
    sounds += NOISE * rng.standard_normal(sounds.shape)
    features = np.concatenate([sounds[:, 1:], sounds[:, :-1]], -1).astype(np.float32)
    frames, lengths = (np.array([len(row) for row in rows], np.int32) for rows in (heard, said))
    return Batch(features, np.pad(padded(said), [(0, 0), (1, 0)]).astype(np.int64), padded(said), frames, lengths)


class Recogniser:
    """An encoder for CTC. As a transducer it also sees the last label."""

    def __init__(self, library: Any, is_transducer: bool) -> None:
        is_torch = library.__name__ == "torch"
        (library.manual_seed if is_torch else library.seed)(0)
        self.tensor, self.is_transducer = library.tensor if is_torch else library.to_tensor, is_transducer
        self.encoder, self.head = library.nn.Linear(2 * FEATURES, HIDDEN), library.nn.Linear(HIDDEN, CLASSES)
        self.predictor = library.nn.Embedding(CLASSES, HIDDEN)
        parameters = [p for layer in (self.encoder, self.predictor, self.head) for p in layer.parameters()]
        if is_torch:
            self.optimizer = library.optim.Adam(parameters, LEARNING_RATE)
            self.clear_gradients = self.optimizer.zero_grad
        else:
            self.optimizer = library.optimizer.Adam(LEARNING_RATE, parameters=parameters)
            self.clear_gradients = self.optimizer.clear_grad

    def logits(self, features: Any, history: Any) -> Any:
        hidden = self.encoder(self.tensor(features))
        if not self.is_transducer:
            return self.head(hidden.tanh()).transpose(0, 1)
        return self.head((hidden.unsqueeze(2) + self.predictor(self.tensor(history)).unsqueeze(1)).tanh())

    def learn(self, loss_function: Loss, batch: Batch) -> float:
        integers = map(self.tensor, (batch.targets, batch.frames, batch.lengths))
        loss = loss_function(self.logits(batch.features, batch.history), *integers)
        self.clear_gradients()
        loss.backward()
        self.optimizer.step()
        return float(loss.item())

    def transcribe(self, features: Any) -> list[int]:
        """One utterance, greedily."""
        best = self.logits(features[None], np.arange(CLASSES)[None]).argmax(-1).numpy()
        if not self.is_transducer:
            return [label for label, _ in itertools.groupby(best[:, 0]) if label != BLANK]
        labels = [BLANK]
        for by_last_label in best[0]:
            if (label := by_last_label[labels[-1]]) != BLANK:
                labels.append(label)
        return labels[1:]

    def accuracy(self) -> float:
        """The share of unseen utterances that it gets wholly right."""
        utterances = zip(*speak(seed=2**31, size=100), strict=True)
        return float(np.mean([self.transcribe(x[:t]) == list(y[:u]) for x, _, y, t, u in utterances]))


def stock_losses(library: Any) -> dict[str, Loss]:
    functional = library.nn.functional
    if library.__name__ == "paddle":
        library.set_device("cpu")
        return {
            "CTCLoss": lambda x, y, t, u: functional.ctc_loss(x, y, t.astype("int64"), u.astype("int64")),
            "RNNTLoss": lambda x, *rest: functional.rnnt_loss(functional.log_softmax(x), *rest, fastemit_lambda=0.0),
        }
    losses: dict[str, Loss] = {"CTCLoss": lambda x, *rest: functional.ctc_loss(x.log_softmax(-1), *rest)}
    if importlib.util.find_spec("torchaudio"):
        losses["RNNTLoss"] = importlib.import_module("torchaudio.transforms").RNNTLoss(BLANK)
    else:
        print("torch RNNTLoss: torchaudio is not installed, so there is no stock loss to compare with\n")
    return losses


def compare(library: Any, name: str, stock: Loss, steps: int) -> bool:
    fused = getattr(importlib.import_module(f"lightop.{library.__name__}").nn, name)(BLANK)
    models = [Recogniser(library, name == "RNNTLoss") for _ in range(2)]
    curves = np.array(
        [[models[0].learn(fused, batch), models[1].learn(stock, batch)] for batch in map(speak, range(steps))]
    )
    print(f"{library.__name__ + ' ' + name:16}{'lightop':>10}{'stock':>10}")
    for step in np.unique(np.linspace(0, steps - 1, 6, dtype=int)):
        print(f"{f'  step {step + 1}':16}{curves[step, 0]:10.5f}{curves[step, 1]:10.5f}")
    print(f"{'  exactly right':16}{models[0].accuracy():10.0%}{models[1].accuracy():10.0%}")
    gap = np.abs(curves[:, 0] / curves[:, 1] - 1).max()
    print(f"  The curves {'match' if gap < TOLERANCE else 'DIFFER'}: their largest relative gap is {gap:.1e}.\n")
    return bool(gap < TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=["torch", "paddle"], help="by default, each that is installed")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    names = [options.framework] if options.framework else list(filter(importlib.util.find_spec, ["torch", "paddle"]))
    if not names or options.steps < 1:
        parser.error("it needs PyTorch or Paddle, and at least one step")
    matches = [
        compare(library, name, stock, options.steps)
        for library in map(importlib.import_module, names)
        for name, stock in stock_losses(library).items()
    ]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
