"""A convolution's geometry, and its value and gradients with their bounds, in NumPy float64."""

import math

import numpy as np

from tests.oracle.autodiff import Bounded, Variable


def as_pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def four_pads(padding):
    pads = as_pair(0 if isinstance(padding, str) else padding)
    return pads if len(pads) == 4 else (pads[0], pads[0], pads[1], pads[1])


def axis_plans(image, kernel, stride=1, padding=0, dilation=1):
    """For rows and then columns: the pad before, the pad after, and the result's extent."""
    pads = four_pads(padding)
    for axis, (size, step) in enumerate(zip(image, as_pair(stride), strict=True)):
        span, (before, after) = (kernel[axis] - 1) * as_pair(dilation)[axis] + 1, pads[2 * axis : 2 * axis + 2]
        if padding == "same":
            total = max((math.ceil(size / step) - 1) * step + span - size, 0)
            before, after = total // 2, total - total // 2
        yield before, after, (size + before + after - span) // step + 1


class _Windows:
    """The three products of a convolution and its gradients, on plain NHWC arrays."""

    def __init__(self, x_shape, weight_shape, groups=1, **geometry):
        self.x_shape, self.weight_shape, self.groups = x_shape, weight_shape, groups
        plans = list(axis_plans(x_shape[1:3], weight_shape[2:], **geometry))
        self.y_shape = (x_shape[0], plans[0][2], plans[1][2], weight_shape[0])
        # For each axis and tap, the pixels that it reads. Padding is one more row or column, of zeros.
        strides, dilations, self.reads = as_pair(geometry.get("stride", 1)), as_pair(geometry.get("dilation", 1)), []
        for axis, (before, _, extent) in enumerate(plans):
            at = np.arange(weight_shape[2 + axis])[:, None] * dilations[axis] + np.arange(extent) * strides[axis]
            self.reads.append(np.where((at >= before) & (at < before + x_shape[1 + axis]), at - before, -1))

    def _taps(self):
        for ky, kx in np.ndindex(self.weight_shape[2:]):
            yield np.s_[:, self.reads[0][ky][:, None], self.reads[1][kx]], np.s_[:, :, ky, kx]

    def _by_group(self, image):
        """As [groups, pixels, channels of a group]."""
        return image.reshape(math.prod(image.shape[:3]), self.groups, image.shape[3] // self.groups).swapaxes(0, 1)

    def _filters(self, tap):
        return np.ascontiguousarray(tap).reshape(self.groups, len(tap) // self.groups, tap.shape[1])

    @staticmethod
    def _padded(x):
        return np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])

    def forward(self, x, weight):
        padded, y = self._padded(x), self._by_group(np.zeros(self.y_shape))
        for pixels, tap in self._taps():
            y += self._by_group(padded[pixels]) @ self._filters(weight[tap]).swapaxes(1, 2)
        return y.swapaxes(0, 1).reshape(self.y_shape)

    def to_x(self, grad, weight):
        padded = self._padded(np.zeros(self.x_shape))
        for pixels, tap in self._taps():
            part = self._by_group(grad) @ self._filters(weight[tap])
            padded[pixels] += part.swapaxes(0, 1).reshape(*self.y_shape[:3], self.x_shape[3])
        return padded[:, :-1, :-1]

    def to_weight(self, grad, x):
        padded, total = self._padded(x), np.zeros(self.weight_shape)
        for pixels, tap in self._taps():
            total[tap] = (self._by_group(grad).swapaxes(1, 2) @ self._by_group(padded[pixels])).reshape(total.shape[:2])
        return total


def _sum_of_products(product, bounded, exact, terms):
    """With the bound that Bounded gives products and their pairwise sum."""
    size = bounded.size + (1 + math.log2(max(terms, 1))) * np.abs(bounded.value)
    return Bounded(product(bounded.value, exact), product(size, np.abs(exact)))


def convolve(x, weight, **geometry):
    windows, taps = _Windows(x.shape, weight.shape, **geometry), math.prod(weight.shape[2:])
    filters, pixels = weight.shape[0] // windows.groups, math.prod(windows.y_shape[:3])
    return Variable(
        _sum_of_products(windows.forward, x.data, weight.data.value, weight.shape[1] * taps),
        [
            (x, lambda g: _sum_of_products(windows.to_x, g, weight.data.value, filters * taps)),
            (weight, lambda g: _sum_of_products(windows.to_weight, g, x.data.value, pixels)),
        ],
    )
