"""Differentiates NumPy float64 formulas, and bounds the error that float32 arithmetic could add to them."""

import math

import numpy as np

# Twice float32's unit roundoff. Times a value's size, it is the tolerance for every op and device.
ARITHMETIC_ERROR = 2.0**-23
# An elementary function may give zero where float32 is about to turn subnormal.
_UNDERFLOW = 2.0**-124 / ARITHMETIC_ERROR
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# Each elementary function, with its derivative in terms of Bounded values.
_FUNCTIONS = {
    "exp": (np.exp, lambda x: x.apply("exp")),
    "expm1": (np.expm1, lambda x: x.apply("exp")),
    "log": (np.log, lambda x: x.power(-1)),
    "softplus": (lambda x: np.logaddexp(0, x), lambda x: x.apply("sigmoid")),
    "sigmoid": (_sigmoid, lambda x: x.apply("sigmoid") * x.scaled(-1).apply("sigmoid")),
    "tanh": (np.tanh, lambda x: Bounded(1) + x.apply("tanh").power(2).scaled(-1)),
    "erf": (_erf, lambda x: (x * x).scaled(-1).apply("exp").scaled(2 / math.sqrt(math.pi))),
}
# The magnitudes of those derivatives, for the bounds.
_SLOPES = {
    "exp": np.exp,
    "expm1": np.exp,
    "log": lambda x: 1 / x,
    "softplus": _sigmoid,
    "sigmoid": lambda x: _sigmoid(x) * _sigmoid(-x),
    "tanh": lambda x: np.cosh(x) ** -2,
    "erf": lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
}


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

    def apply(self, name):
        """An elementary function is allowed one rounding of its argument and two of its result."""
        value = _FUNCTIONS[name][0](self.value)
        inherited = np.where(np.isinf(self.value), 0, _SLOPES[name](self.value) * (self.size + np.abs(self.value)))
        return self.rounded(value, inherited + np.abs(value) + _UNDERFLOW)

    def rearranged(self, move):
        return Bounded(move(self.value), move(self.size))

    def is_near(self, point):
        """Where rounding could put the value on either side of `point`."""
        return np.abs(self.value - point) < ARITHMETIC_ERROR * self.size

    def scaled(self, factor):
        return self.rounded(self.value * factor, self.size * np.abs(factor))

    def broadcast_to(self, shape):
        return self.rearranged(lambda array: np.broadcast_to(array, shape))

    def sum_to(self, shape):
        """Undoes a broadcast, with the bound of pairwise summation."""
        if self.value.shape == shape:
            return self

        def total(array):
            array = np.asarray(array.sum(tuple(range(array.ndim - len(shape)))))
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

    def apply(self, name):
        return Variable(self.data.apply(name), [(self, lambda g: g * _FUNCTIONS[name][1](self.data))])

    def exp_within(self, error):
        """The exponential, known only to within `error`, as when it has been stored in a narrow dtype."""
        exact = self.data.apply("exp")
        data = Bounded(exact.value, exact.size + error / ARITHMETIC_ERROR)
        return Variable(data, [(self, lambda g: g * data)])

    def clip(self, low, high, closed=False):
        """The slope at the ends is 0, or 1 if `closed`. Within rounding of them it may be either."""
        x = self.data
        inside = ~((x.value < low) | (x.value > high)) if closed else (x.value > low) & (x.value < high)
        inside |= np.isinf(x.value) & ((x.value == low) | (x.value == high))
        doubtful = x.is_near(low) | x.is_near(high)
        slope = Bounded(inside, doubtful / ARITHMETIC_ERROR)
        data = Bounded(np.clip(x.value, low, high), np.where(inside | doubtful, x.size, 0))

        def to_parent(gradient):
            """Where the slope may be either, all the gradient's own error may pass too."""
            product = gradient * slope
            return Bounded(product.value, product.size + np.where(doubtful, gradient.size, 0))

        return Variable(data, [(self, to_parent)])

    def where(self, chosen, otherwise):
        """The gradient passes everywhere, so what follows must make it zero where `otherwise` was taken."""
        data = Bounded(np.where(chosen, self.data.value, otherwise), np.where(chosen, self.data.size, 0))
        return Variable(data, [(self, lambda g: g)])

    def reshape(self, shape):
        data = self.data.rearranged(lambda array: np.reshape(array, shape))
        return Variable(data, [(self, lambda g: g.rearranged(lambda array: np.reshape(array, self.shape)))])

    def moveaxis(self, source, target):
        data = self.data.rearranged(lambda array: np.moveaxis(array, source, target))
        return Variable(data, [(self, lambda g: g.rearranged(lambda array: np.moveaxis(array, target, source)))])

    def __getitem__(self, index):
        def placed(part):
            whole = np.zeros(self.shape)
            whole[index] = part
            return whole

        return Variable(self.data.rearranged(lambda array: array[index]), [(self, lambda g: g.rearranged(placed))])

    def sum(self, *axes):
        kept_shape = np.array(self.shape, int)
        kept_shape[list(axes)] = 1
        return Variable(self.data.sum_to(tuple(kept_shape)), [(self, lambda g: g.broadcast_to(self.shape))])

    def mean(self, *axes):
        return self.sum(*axes) * (1 / max(math.prod(self.shape[axis] for axis in axes), 1))

    def with_data(self, data):
        """Replaces the value or its bound, as rounding does, and lets the gradient pass."""
        return Variable(data, [(self, lambda g: g)])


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
