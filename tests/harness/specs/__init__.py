"""A spec for each op. Listing one here gives it every generic check of tests/conformance."""

from . import channel_norm, conv, elementwise, quant_gemm, row_norm, softmax

SPECS = {spec.name: spec for family in (row_norm, elementwise, softmax, channel_norm) for spec in family.SPECS}
# Ops without a backward kernel, whose tensors fit none of the generic shapes. test_conv*.py and
# test_quant_*.py have their checks.
INFERENCE_SPECS = {spec.name: spec for family in (conv, quant_gemm) for spec in family.SPECS}
RANDOM_SPECS = {name: spec for name, spec in SPECS.items() if spec.mask_probe}
