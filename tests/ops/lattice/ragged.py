"""Random ragged batches for the losses, as a user holds them: NumPy arrays in the order of the arguments.

Unlike the oracle's cases they suit the stock losses too, which read the padding or refuse empty samples.
"""

from typing import NamedTuple

import numpy as np

from tests.oracle.arrays import random_array

LOSS_FUNCTIONS = ("loss_ctc", "loss_rnnt")


class Batch(NamedTuple):
    logits: np.ndarray
    targets: np.ndarray
    logit_lengths: np.ndarray
    target_lengths: np.ndarray

    def concatenated(self):
        return self._replace(targets=self.targets[np.arange(self.targets.shape[1]) < self.target_lengths[:, None]])

    def batch_major(self):
        return self._replace(logits=np.ascontiguousarray(self.logits.swapaxes(0, 1)))

    def on(self, driver, dtype="float32"):
        """The logits require a gradient."""
        logits = driver.leaf(driver.from_numpy(self.logits.copy(), dtype), True)
        return [logits, *(driver.from_numpy(array.copy(), array.dtype.name) for array in self[1:])]


def ragged_batch(name, seed=0, samples=5, frames=13, labels=4, classes=7, blank=0):
    """The first sample has the full lengths, and every target fits its frames. Padding holds labels too."""
    rng = np.random.default_rng(seed)
    target_lengths = np.append(labels, rng.integers(1, labels + 1, samples - 1))
    logit_lengths = np.append(frames, rng.integers(2 * target_lengths[1:], frames + 1))
    targets = (rng.integers(1, classes, (samples, labels)) + blank) % classes
    shape = (frames, samples, classes) if name == "loss_ctc" else (samples, frames, labels + 1, classes)
    return Batch(np.float32(random_array(rng, shape).values), *map(np.int32, (targets, logit_lengths, target_lengths)))


def loss_and_gradient(driver, function, logits, *integers, **options):
    """As NumPy arrays. Each element of the loss gets an incoming gradient of its own."""
    loss = function(logits, *integers, **options)
    incoming = np.linspace(0.5, 2, np.prod(loss.shape, dtype=int), dtype=np.float32).reshape(tuple(loss.shape))
    (gradient,) = driver.grad([loss], [logits], [driver.from_numpy(incoming, "float32")])
    return driver.to_numpy(loss), driver.to_numpy(gradient)


def assert_same(got, want):
    for own, wanted in zip(got, want, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_array_equal(own, wanted, strict=True)


def assert_agrees(got, stock):
    """A stock loss sums log-probabilities in float32, so it is itself only this close."""
    for own, wanted in zip(got, stock, strict=True):
        assert own.shape == wanted.shape
        np.testing.assert_allclose(own, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(), equal_nan=False)
