"""A spec for each op. Listing one here gives it every generic check of tests/conformance."""

from . import row_norm

SPECS = {spec.name: spec for spec in row_norm.SPECS}
RANDOM_SPECS = {name: spec for name, spec in SPECS.items() if spec.mask_probe}
