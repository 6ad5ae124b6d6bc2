"""The tests that are particular to the losses, and that CTC and RNN-T share."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from lightop._ops import OPS
from tests import SHARED
from tests.ops.lattice.cases import INTEGERS, REDUCTIONS, Batch, changed, each_form, given_case, random_case
from tests.ops.lattice.runs import assert_refused, check, check_invalid, first_row
from tests.oracle.arrays import FLOATS, LARGEST, Array
from tests.oracle.comparison import Result, assert_matches, assert_same_bits, expected

PUBLISHED = SHARED / "cases" / "losses.json"


class LossChecks:
    """A subclass gives `spec`."""

    spec = None

    def case(self, batch=None, **options):
        return random_case(self.spec, batch, **options)

    def test_published_vectors(self, eager):
        if not PUBLISHED.exists():
            pytest.skip("the published vectors are in ../shared/cases/losses.json, which this checkout lacks")
        vectors = json.loads(PUBLISHED.read_text())[self.spec.name.removeprefix("loss_")]
        assert vectors
        for vector in vectors:
            assert vector["input_kind"] == "logits"
            arguments = (vector[key] for key in ("inputs", "labels", "input_lengths", "label_lengths"))
            order = {"time_major": True} if "time_major" in self.spec.options else {}
            case = given_case(self.spec, *arguments, blank=vector["blank"], **order)
            losses, gradient = check(eager, replace(case, grads=(Array(np.ones(len(vector["labels"]))),)))
            got = {"expected_costs": losses, "expected_grads": gradient}
            got["expected_mean"] = check(eager, replace(case.with_options(reduction="mean"), wanted=()))[0]
            for key in got.keys() & vector.keys():
                np.testing.assert_allclose(got[key], vector[key], 0, vector["atol"], err_msg=vector["name"])

    def test_each_form_of_the_op(self, eager):
        """With each reduction, with strides, and without a gradient."""
        for reduction, dtype, layout in zip(
            REDUCTIONS, FLOATS, ("transposed", "every_other", "misaligned"), strict=True
        ):
            for case in each_form(self.case(dtype=dtype, reduction=reduction)):
                check(eager, case.laid_out(layout))
                check(eager, replace(case, wanted=()))

    def test_integers_of_either_width(self, eager):
        case = self.case()
        for dtypes in itertools.product(["int32", "int64"], repeat=3):
            arrays = {name: replace(case.tensors[name], dtype=d) for name, d in zip(INTEGERS, dtypes, strict=True)}
            check(eager, case.with_tensors(**arrays))

    def test_broadcast_logits_and_gradient(self, eager):
        case = changed(self.case(), "logits", ..., 0.5)
        case = case.with_tensors(logits=case.tensors["logits"].laid_out("broadcast"))
        check(eager, replace(case, grads=(Array(np.full(4, 3.0), layout="broadcast"),)))

    @pytest.mark.parametrize("reduction", REDUCTIONS)
    def test_no_samples(self, eager, reduction):
        for case in each_form(self.case(Batch(0, 3, 2, 5), reduction=reduction)):
            loss = check(eager, case)[0]
            np.testing.assert_array_equal(loss, {"none": [], "sum": 0, "mean": np.nan}[reduction])

    def test_empty_targets(self, eager):
        for case in each_form(changed(self.case(reduction="mean"), "target_lengths", ..., 0)):
            check(eager, case)

    @pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf, 1e4])
    def test_padding_changes_nothing_and_gets_no_gradient(self, eager, filler):
        case = self.case(dtype="float16")
        padding = np.isnan(case.tensors["logits"].values)
        filled = changed(case, "logits", padding, filler)
        assert padding.any()
        assert not check(eager, filled)[1][padding].any()
        assert_same_bits(eager.run(filled), eager.run(changed(case, "logits", padding, 0)))

    def test_padding_gets_zero_from_an_infinite_incoming_gradient(self, eager):
        case = self.case()
        padding = np.isnan(case.tensors["logits"].values)
        gradient = eager.run(replace(case, grads=(Array(np.full(4, np.inf)),))).grads["logits"].values
        assert not gradient[padding].any()
        assert not np.isfinite(gradient[0]).all()

    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("mask", ["infinite", "lowest"])
    def test_masked_classes(self, eager, dtype, mask):
        """The class that no sample uses is masked everywhere, and others where a path can go round them."""
        case, low = self.case(Batch(1, 14, 3, 20), dtype=dtype), -np.inf if mask == "infinite" else -LARGEST[dtype]
        labels = case.tensors["targets"].values[0].astype(int)
        unused = max(set(range(20)) - set(labels))
        for index in [(..., unused), (0, 2, ..., labels[1]), (0, 0, ..., labels[0]), (*first_row(case, 0, 5), 0)]:
            case = changed(case, "logits", index, low)
        loss, gradient = check(eager, case)
        assert np.isfinite(loss).all()
        assert not gradient[..., unused].any()

    def test_a_label_that_is_never_possible_gives_infinity(self, eager):
        case = self.case()
        label = int(case.tensors["targets"].values[0, 1])
        assert check(eager, changed(case, "logits", (0, ..., label), -np.inf))[0][0] == np.inf

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_huge_logits(self, eager, dtype):
        for spread in (0, 10, 60, 3000):
            check(eager, self.case(dtype=dtype, spread=spread))
        case = self.case(dtype=dtype)
        for offset in (3e4, -3e4, -LARGEST[dtype] / 2, LARGEST[dtype] / 2):
            check(eager, changed(case, "logits", ..., case.tensors["logits"].values + offset))

    @pytest.mark.parametrize(("columns", "value"), [(5, np.nan), (0, np.nan), (5, np.inf), (slice(None), -np.inf)])
    def test_a_row_that_is_no_distribution_spoils_its_sample_alone(self, eager, columns, value):
        case = self.case()
        for sample in (0, 2):
            row = first_row(case, sample, int(case.tensors["logit_lengths"].values[sample]) - 1)
            losses = check(eager, changed(case, "logits", (*row, columns), value))[0]
            assert np.flatnonzero(np.isnan(losses)).tolist() == [sample]

    def test_invalid_labels(self, driver):
        case = self.case(Batch(9, 12, 3, 7), integers="int64", blank=2)
        case = changed(changed(case, "target_lengths", ..., 2), "targets", ..., [1, 3, 4])
        case = changed(changed(case, "logit_lengths", ..., 12), "logits", np.isnan(case.tensors["logits"].values), 1)
        for sample, label in enumerate([7, -1, 2, 2**32, -(2**40), 2**62], 1):
            case = changed(case, "targets", (sample, sample % 2), label)
            if not driver.traced:
                check_invalid(driver, case, "targets", list(range(1, sample + 1)))
        for form in each_form(case)[: 1 if driver.traced else None]:
            check_invalid(driver, form, "targets", [1, 2, 3, 4, 5, 6])

    @pytest.mark.parametrize("name", ["logit_lengths", "target_lengths"])
    def test_invalid_lengths(self, driver, name):
        case = self.case(Batch(8, 6, 3, 7), integers="int64")
        wrong = [7 if name == "logit_lengths" else 4, -1, 2**32, -(2**32), 2**62, -(2**63)]
        check_invalid(driver, changed(case, name, slice(1, 7), wrong), name, [1, 2, 3, 4, 5, 6])

    def test_an_invalid_sample_makes_the_mean_nan_and_leaves_other_gradients(self, c_abi):
        loss, gradient = check(c_abi, changed(self.case(reduction="mean"), "logit_lengths", 1, -1))
        assert np.isnan(loss)
        assert np.isfinite(gradient[[0, 2, 3]]).all()

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_gradients_of_both_results_add(self, c_abi, dtype):
        grads = Array.of([1, -2, 0.5, 0], dtype, "every_other"), Array.of(3, dtype)
        for reduction in ("sum", "mean"):
            for case in each_form(self.case(reduction=reduction)):
                check(c_abi, replace(case.declared, grads=grads))

    def saved(self, c_abi, case):
        """What forward saves, and a function from those tensors to the gradient."""
        name, attrs = case.spec.lower(case)
        op = OPS[name]
        produced = c_abi.call(op, case.tensors, attrs | {"for_backward": True})

        def backward(saved, dtype="float32"):
            known = case.tensors | saved | {"grad_losses": case.grads[0]}
            own = {a.name: attrs[a.name] for a in op.gradient.attrs if a.name in attrs} | {"grad_logits_dtype": dtype}
            return c_abi.call(op.gradient, {t.name: known.get(t.name) for t in op.gradient.inputs}, own)["grad_logits"]

        return {name: array for name, array in produced.items() if not name.startswith("loss")}, backward

    def test_all_that_is_saved_is_written(self, c_abi):
        for case in each_form(self.case()):
            for name, array in self.saved(c_abi, case)[0].items():
                unwritten = (
                    np.isnan(array.values) if array.dtype in FLOATS else array.values == np.iinfo(array.dtype).min
                )
                assert not unwritten.any(), name

    def test_a_gradient_in_another_dtype(self, c_abi):
        for given, wanted in itertools.permutations(FLOATS, 2):
            case = self.case(Batch(3, 6, 3, 24), dtype=given)
            saved, backward = self.saved(c_abi, case)
            answers = {"grad logits": (expected(case)["grad logits"][0], wanted)}
            assert_matches(Result([], {"logits": backward(saved, wanted)}), answers)

    def test_saved_tensors_must_be_dense(self, c_abi):
        saved, backward = self.saved(c_abi, self.case())
        for name, array in saved.items():
            with pytest.raises(ValueError, match="dense"):
                backward(saved | {name: array.laid_out("every_other")})

    def test_backward_stays_in_bounds_whatever_was_saved(self, c_abi):
        """The driver checks the guard bytes, and a sanitizer the reads."""
        rng = np.random.default_rng(0)
        for case in each_form(self.case()):
            saved, backward = self.saved(c_abi, case)
            for name, array in saved.items():
                wild = [-1, 0, 1, 5, 19, 1000, -(2**31), 2**31 - 1, *[2**62] * (array.dtype == "int64")]
                spoilt = replace(array, values=rng.choice(wild, array.shape).astype(float))
                assert backward(saved | {name: spoilt}).shape == case.tensors["logits"].shape

    @pytest.mark.parametrize(
        ("name", "shape"),
        [
            ("logits", (4, 7)),
            ("targets", (3, 4)),
            ("targets", (4, 4, 1)),
            ("logit_lengths", (5,)),
            ("target_lengths", (4, 1)),
        ],
    )
    def test_wrong_shapes(self, eager, name, shape):
        case = self.case()
        wrong = case.with_tensors(**{name: Array(np.ones(shape), case.tensors[name].dtype)})
        assert_refused(eager, wrong, ValueError, f"{name} must have shape [")
