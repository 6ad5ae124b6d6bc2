"""permute as a function of floats. test_values.py moves elements of every size through the C ABI."""

from hypothesis import strategies as st

from tests.oracle.spec import Spec


def _reference(mask, x, *, dims):
    return [(x.moveaxis(dims, range(len(dims))), x.dtype)]


def _fit_options(shape, options):
    rank = len(shape)
    return {} if len(options["dims"]) == rank else {"dims": (*range(1, rank, 2), *range(0, rank, 2))}


def _packed(dims):
    order = sum(axis % len(dims) << 4 * place for place, axis in enumerate(dims))
    return (order + 2**63) % 2**64 - 2**63


def _meet_checks(drawer, known):
    known["order"] = _packed(drawer.rng.sample(range(len(known["all"])), len(known["all"])))
    known |= drawer.forward.reordering.missing_extents(known)


SPECS = (
    Spec(
        name="permute",
        reference=_reference,
        tensor_shapes=lambda shape, options: {"x": shape},
        shapes=((3, 5, 40), (7, 3), (19,), (2,) * 9, (), (2, 3, 4, 5), (131, 197), (2, 52, 60, 3), (2, 37, 12, 16)),
        shape_strategy=st.lists(st.integers(0, 9), max_size=5).map(tuple),
        options={"dims": (2, 0, 1)},
        variants=tuple({"dims": dims} for dims in [(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0), (-2, -1, 0)]),
        fit_options=_fit_options,
        activations_kept=0,
        split_axes=None,
        exact_specials=True,
        lower=lambda case: ("permute", {"order": _packed(case.options["dims"])}),
        meet_checks=_meet_checks,
    ),
)
