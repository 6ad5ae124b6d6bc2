"""The CTC and RNN-T losses in float64 logarithms, with bounds on what float32 arithmetic could add.

Sizes are in units of ARITHMETIC_ERROR. A step along a path costs the rounding of its probability and of the recursion.
A loss may collect all of that. An occupancy is a ratio between paths of equally many steps, from which any bias
cancels, so its steps add in quadrature. Neither bound lets the error of a step grow with the loss so far.
"""

import numpy as np

from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded, Variable

_STEP = 8  # two exponentials, a sum, a quotient, and the recursion's sums and product
_ARGUMENT = 1.5  # an exponential's argument is rounded as a difference, and again as a power of two
_UNDERFLOW = 2.0**-120 / ARITHMETIC_ERROR
_RARE = 2.0**-10  # less likely cells may lie on paths with larger errors than the usual one


class _Softmax:
    """Of the rows that are `live`. `broken` says which samples have one that is not a distribution."""

    def __init__(self, logits, live):
        shifted = np.where(live[..., None], logits, 0)
        shifted = shifted - shifted.max(-1, keepdims=True)
        log = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        self.broken = np.isnan(log).any(tuple(range(1, log.ndim)))
        self.log = np.where(np.isnan(log), 0, log)
        self.values, self.surprise = np.exp(self.log), np.where(np.isinf(self.log), 0, -self.log)
        self.step_size = _STEP + (self.values * self.surprise).sum(-1)
        self.size = self.values * (self.step_size[..., None] + _ARGUMENT * self.surprise) + _UNDERFLOW


def _per_sample(values, like):
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _judged_labels(targets, lengths, blank, classes):
    """Which samples have only labels, and the labels as indices, with the blank elsewhere."""
    used = np.arange(targets.shape[1]) < lengths[:, None]
    legal = (targets >= 0) & (targets < classes) & (targets != blank)
    return (legal | ~used).all(1), np.where(used & legal, targets, blank).astype(int)


def _drift(step_sizes):
    return 2 * np.sqrt((step_sizes**2).sum(1))


def _losses(logits, losses, step_sizes, gradient, valid, live, dropped):
    """Applies what lattice/problem.h says of invalid samples, padding and losses that are not finite."""
    losses = np.where(valid, np.where(dropped, 0, losses), np.nan)
    counted = live[..., None] & ~_per_sample(dropped, gradient.value)
    spoilt = _per_sample(~valid, counted) | (counted & _per_sample(~np.isfinite(losses), counted))

    def to_logits(incoming):
        scaled = gradient * incoming.rearranged(lambda array: _per_sample(array, counted))
        return Bounded(np.where(spoilt, np.nan, np.where(counted, scaled.value, 0)), np.where(counted, scaled.size, 0))

    return Variable(Bounded(losses, np.where(dropped, 0, step_sizes.sum(1) + 2 * losses)), [(logits, to_logits)])


def padded(targets, lengths):
    """Concatenated targets as rows. Labels past the end are -1, and an impossible length takes none."""
    taken = np.where((lengths >= 0) & (lengths <= len(targets)), lengths, 0).astype(int)
    at = (np.cumsum(taken) - taken)[:, None] + np.arange(taken.max(initial=0))
    return np.append(targets, -1)[np.minimum(at, len(targets))]


def ctc(logits, targets, logit_lengths, target_lengths, blank, zero_infinity):
    """Each sample's loss, from a Variable [samples, frames, classes] and padded targets."""
    samples, frames, classes = logits.shape
    valid, labels = _judged_labels(targets, target_lengths, blank, classes)
    valid &= (logit_lengths >= 0) & (logit_lengths <= frames)
    valid &= (target_lengths >= 0) & (target_lengths <= targets.shape[1])
    live = np.arange(frames) < np.where(valid, logit_lengths, 0)[:, None]
    softmax = _Softmax(logits.data.value, live)

    # The states are blank, label, blank, ..., blank. A path may skip the blank between different labels.
    states = np.full((samples, 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    skips = np.where(states[:, 2:] != states[:, :-2], 0, -np.inf)
    from_end = 2 * target_lengths[:, None] - np.arange(states.shape[1])
    ends = np.where((from_end == 0) | (from_end == 1), 0, -np.inf)
    rows = np.arange(samples)[:, None]

    def spread(now, skips):
        after = now.copy()
        after[:, 1:] = np.logaddexp(after[:, 1:], now[:, :-1])
        after[:, 3::2] = np.logaddexp(after[:, 3::2], now[:, 1:-2:2] + skips[:, 1::2])
        return after

    alphas = np.full((frames + 1, *states.shape), -np.inf)
    alphas[0, :, 0] = 0
    for t in range(frames):
        alphas[t + 1] = np.where(live[:, t, None], spread(alphas[t], skips) + softmax.log[rows, t, states], alphas[t])
    likelihood = np.logaddexp.reduce(alphas[-1] + ends, 1)

    occupancy, beta, bins = np.zeros(logits.shape), ends, (rows * classes + states).ravel()
    for t in reversed(range(frames)):
        shares = np.exp(alphas[t + 1] + beta - likelihood[:, None])
        occupancy[:, t] = np.bincount(bins, shares.ravel(), samples * classes).reshape(samples, classes)
        emitted = beta + softmax.log[rows, t, states]
        beta = np.where(live[:, t, None], spread(emitted[:, ::-1], skips[:, ::-1])[:, ::-1], beta)

    step_sizes = np.where(live, softmax.step_size + _ARGUMENT * (occupancy * softmax.surprise).sum(2), 0)
    # The blank's occupancy may be taken as 1 less the labels', so the bound is absolute.
    drift = np.zeros((samples, classes))
    drift[rows, states] = _drift(step_sizes)[:, None]
    gradient = Bounded(softmax.values - occupancy, softmax.size + drift[:, None])
    losses = np.where(softmax.broken, np.nan, -likelihood)
    return _losses(logits, losses, step_sizes, gradient, valid, live, np.isinf(losses) & zero_infinity)


def rnnt(logits, targets, logit_lengths, target_lengths, blank, clamp, fastemit_lambda):
    """Each sample's loss, from a Variable [samples, frames, positions, classes]."""
    samples, frames, positions, classes = logits.shape
    valid, labels = _judged_labels(targets, target_lengths, blank, classes)
    valid &= (logit_lengths >= 1) & (logit_lengths <= frames)
    valid &= (target_lengths >= 0) & (target_lengths <= min(targets.shape[1], positions - 1))
    own_frames, own_labels = (np.where(valid, each, 0).astype(int) for each in (logit_lengths, target_lengths))
    n, t, u = np.indices((samples, frames, positions), sparse=True)
    live = (t < own_frames[n]) & (u <= own_labels[n])
    softmax = _Softmax(logits.data.value, live)
    label = np.pad(labels, ((0, 0), (0, positions)), constant_values=blank)[n, u]

    # Cell (t, u) is held at [t + u, u], so that a step of the recursion is a row.
    diagonals, cell = frames + positions + 1, (n, t + u, u)
    by_blank, by_label, alpha, beta = np.full((4, samples, diagonals, positions + 1), -np.inf)
    by_blank[cell] = np.where(live, softmax.log[..., blank], -np.inf)
    by_label[cell] = np.where(live & (u < own_labels[n]), softmax.log[n, t, u, label], -np.inf)
    end = np.arange(samples), own_frames + own_labels, own_labels
    alpha[:, 0, 0] = beta[end] = 0
    for d in range(1, diagonals):
        alpha[:, d] = alpha[:, d - 1] + by_blank[:, d - 1]
        alpha[:, d, 1:] = np.logaddexp(alpha[:, d, 1:], (alpha[:, d - 1] + by_label[:, d - 1])[:, :-1])
    for d in reversed(range(diagonals - 1)):
        onward = np.logaddexp(beta[:, d + 1, :-1] + by_blank[:, d, :-1], beta[:, d + 1, 1:] + by_label[:, d, :-1])
        beta[:, d, :-1] = np.logaddexp(beta[:, d, :-1], onward)
    likelihood = alpha[end]

    occupancy = np.zeros(logits.shape)
    occupancy[n, t, u, label] = np.exp(alpha[cell] + by_label[cell] + beta[n, t + u + 1, u + 1] - likelihood[n])
    blanks = np.exp(alpha[cell] + by_blank[cell] + beta[n, t + u + 1, u] - likelihood[n])
    occupancy[..., blank] = blanks
    step_sizes = np.zeros(alpha.shape)
    step_sizes[cell] = (occupancy * (softmax.step_size[..., None] + _ARGUMENT * softmax.surprise)).sum(3)
    step_sizes = step_sizes.sum(2)

    occupancy *= 1 + fastemit_lambda
    occupancy[..., blank] = blanks
    total, drift = occupancy.sum(3, keepdims=True), _per_sample(_drift(step_sizes), occupancy)
    rare = softmax.values.copy()
    rare[n, t, u, label] = rare[..., blank] = 1
    values = softmax.values * total - occupancy
    size = softmax.size * total + drift * (softmax.values * total + occupancy + _RARE * rare) + _UNDERFLOW
    gradient = Bounded(np.clip(values, -clamp, clamp) if clamp > 0 else values, size)
    losses = np.where(softmax.broken, np.nan, -likelihood)
    return _losses(logits, losses, step_sizes, gradient, valid, live, np.zeros(samples, bool))


def reduced(losses, mean, labels=1):
    """The op's two results."""
    samples = losses.shape[0]
    total = (losses * (1 / (samples * np.maximum(labels, 1.0)) if mean else 1)).sum(0).reshape(())
    return [(losses, "float32"), (total + np.nan if mean and samples == 0 else total, "float32")]
