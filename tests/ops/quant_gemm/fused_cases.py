"""The norms and gated activations that quantise: each is another family's case, with the quantiser after it."""

import functools

from tests.ops.elementwise import cases as elementwise
from tests.ops.quant_gemm import oracle
from tests.ops.row_norm import cases as row_norm
from tests.oracle.arrays import FP8
from tests.oracle.autodiff import Variable
from tests.oracle.spec import Case, Spec

_FLOAT_SPECS = {spec.name: spec for spec in (*row_norm.SPECS, *elementwise.SPECS)}
_WITH_RESIDUAL = {"rmsnorm": "rn_add_dropout", "layernorm": "ln_add_dropout"}


def _float_call(name, has_residual, float_dtype=None, **options):
    """The spec and the options of the op that leaves floats."""
    options |= {"out_dtype": float_dtype} if float_dtype else {}
    if has_residual:
        return _FLOAT_SPECS[_WITH_RESIDUAL[name]], options | {"p": 0.0, "return_sum": True}
    return _FLOAT_SPECS[name], options


def _reference(name, mask, dtype="int8", **arguments):
    spec, arguments = _float_call(name, "residual" in arguments, **arguments)
    (y, float_dtype), *total = spec.reference(mask, **arguments)
    codes, scale = oracle.quantize_result(y.data, float_dtype, dtype == FP8)
    return [(Variable(codes), dtype), (Variable(scale), "float32"), *total]


def _spec(name):
    lower = _FLOAT_SPECS[name].lower if "glu" in name else Spec.lower
    return Spec(f"{name}_quantize", functools.partial(_reference, name), None, generic=False, lower=lower)


FUSED = {name: _spec(name) for name in ("rmsnorm", "layernorm", "glu", "bias_glu")}
SPECS = tuple(FUSED.values())
# Each op's name, whether it has a residual, and its options.
KINDS = {
    "rms": ("rmsnorm", False, {}),
    "rms_add": ("rmsnorm", True, {"weight_offset": 1.0}),
    "layer": ("layernorm", False, {}),
    "layer_add": ("layernorm", True, {"eps": 0.25}),
    "swiglu": ("glu", False, {"act": "silu"}),
    "halves": ("bias_glu", False, {"act": "gelu_tanh", "gate_last": True}),
}


def fused_case(kind, shape=(5, 48), floats="float32", dtypes=None, without=(), **options):
    """`shape` is that of the result. `dtypes` overrides `floats` for some of the tensors."""
    name, has_residual, own_options = KINDS[kind]
    tensors = _float_call(name, has_residual)[0].case(shape, floats, dtypes, without).tensors
    return Case(FUSED[name], tensors, own_options | options, (None,) * (2 + has_residual), ())


def float_case(case):
    """The call that leaves floats."""
    options = {name: value for name, value in case.options.items() if name != "dtype"}
    spec, options = _float_call(case.spec.name.removesuffix("_quantize"), "residual" in case.tensors, **options)
    return Case(spec, case.tensors, options, case.grads[1:], ())
