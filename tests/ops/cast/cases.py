"""The casts of several tensors. Their number varies, so test_values.py takes the place of the generic checks."""

from tests.oracle.spec import Spec


def _reference(mask, *, dtype, **tensors):
    return [(tensor, dtype) for tensor in tensors.values()]


def _tensor_shapes(shapes, options):
    return {f"x{index}": shape for index, shape in enumerate(shapes)}


CAST = Spec("cast_together", _reference, _tensor_shapes, options={"dtype": "bfloat16"}, generic=False)
SPECS = (CAST,)
