"""Differentiates NumPy float64 formulas, and bounds the error that float32 arithmetic could add to them."""

import numpy as np


class Bounded:
    """A value with its `size`: to first order, evaluating it with unit roundoff u errs by at most u * size.

    Tolerances follow from this, so they are tight where a formula is well conditioned and honest where
    it cancels.
    """

    def __init__(self, value, size=None):
        self.value = np.asarray(value, np.float64)
        self.size = np.zeros(self.value.shape) if size is None else size

    @staticmethod
    def rounded(value, inherited_size):
        return Bounded(value, inherited_size + np.abs(value))

    def __add__(self, other):
        return self.rounded(self.value + other.value, self.size + other.size)

    def __mul__(self, other):
        return self.rounded(self.value * other.value, np.abs(self.value) * other.size + np.abs(other.value) * self.size)

    def power(self, exponent):
        inherited = np.abs(exponent * self.value ** (exponent - 1)) * self.size
        return self.rounded(self.value**exponent, np.where(np.isinf(self.value), 0, inherited))

    def scaled(self, factor):
        return self.rounded(self.value * factor, self.size * np.abs(factor))

    def broadcast_to(self, shape):
        return Bounded(np.broadcast_to(self.value, shape), np.broadcast_to(self.size, shape))

    def sum_to(self, shape):
        """Undoes a broadcast, with the bound of pairwise summation."""
        if self.value.shape == shape:
            return self

        def total(array):
            array = array.sum(tuple(range(array.ndim - len(shape))))
            return array.sum(tuple(axis for axis, extent in enumerate(shape) if extent == 1), keepdims=True)

        depth = np.log2(max(self.value.size / max(np.prod(shape), 1), 1))
        return Bounded(total(self.value), total(self.size + depth * np.abs(self.value)))


class Variable:
    """A node of a formula. `parents` pairs each operand with the map from this node's gradient to its own."""

    def __init__(self, data, parents=(), dtype=None):
        self.data = data if isinstance(data, Bounded) else Bounded(data)
        self.parents = parents
        self.dtype = dtype

    @property
    def shape(self):
        return self.data.value.shape

    def __add__(self, other):
        other = other if isinstance(other, Variable) else Variable(other)
        return Variable(self.data + other.data, [(self, lambda g: g), (other, lambda g: g)])

    def __sub__(self, other):
        return self + other * -1

    def __mul__(self, other):
        if not isinstance(other, Variable):
            return Variable(self.data.scaled(other), [(self, lambda g: g.scaled(other))])
        return Variable(self.data * other.data, [(self, lambda g: g * other.data), (other, lambda g: g * self.data)])

    def __pow__(self, exponent):
        def to_parent(gradient):
            return gradient * self.data.power(exponent - 1).scaled(exponent)

        return Variable(self.data.power(exponent), [(self, to_parent)])

    def mean(self, axis):
        count = max(self.shape[axis], 1)
        kept_shape = list(self.shape)
        kept_shape[axis] = 1
        data = self.data.sum_to(tuple(kept_shape)).scaled(1 / count)
        return Variable(data, [(self, lambda g: g.scaled(1 / count).broadcast_to(self.shape))])

    def with_value(self, value):
        """Replaces the value, as rounding does, and lets the gradient pass."""
        return Variable(Bounded(value, self.data.size), [(self, lambda g: g)])


def gradients(outputs, incoming, inputs):
    """The gradient of each of `inputs`, given each output's. An incoming gradient may be None."""
    order = {}

    def visit(node):
        if node not in order:
            for parent, _ in node.parents:
                visit(parent)
            order[node] = None

    totals = {}

    def accumulate(node, gradient):
        gradient = gradient.sum_to(node.shape)
        totals[node] = totals[node] + gradient if node in totals else gradient

    for output, gradient in zip(outputs, incoming, strict=True):
        if gradient is not None:
            visit(output)
            accumulate(output, Bounded(gradient))
    for node in reversed(order):
        gradient = totals.pop(node) if node.parents else None
        for parent, to_parent in node.parents:
            accumulate(parent, to_parent(gradient))
    return [totals.get(node) or Bounded(np.zeros(node.shape)) for node in inputs]
