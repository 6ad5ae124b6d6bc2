"""A spec for each op. Listing one here gives it every generic check of this folder."""

from tests.ops.channel_norm import cases as channel_norm
from tests.ops.conv import cases as conv
from tests.ops.elementwise import cases as elementwise
from tests.ops.quant_gemm import cases as quant_gemm
from tests.ops.row_norm import cases as row_norm
from tests.ops.softmax import cases as softmax

SPECS = {spec.name: spec for family in (row_norm, elementwise, softmax, channel_norm) for spec in family.SPECS}
# Ops without a backward kernel, whose tensors fit none of the generic shapes. test_conv*.py and
# test_quant_*.py have their checks.
INFERENCE_SPECS = {spec.name: spec for family in (conv, quant_gemm) for spec in family.SPECS}
RANDOM_SPECS = {name: spec for name, spec in SPECS.items() if spec.mask_probe}
