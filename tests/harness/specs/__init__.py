"""A spec for each op. Listing one here gives it every generic check of tests/conformance."""

from . import channel_norm, elementwise, row_norm, softmax

SPECS = {spec.name: spec for family in (row_norm, elementwise, softmax, channel_norm) for spec in family.SPECS}
RANDOM_SPECS = {name: spec for name, spec in SPECS.items() if spec.mask_probe}
