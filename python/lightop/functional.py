"""The functions that all three frameworks share, where a pickle finds them. Each follows its tensors' framework."""

import inspect

from ._ops import FUNCTIONS

globals().update({name: value for name, value in FUNCTIONS.items() if inspect.isfunction(value)})
