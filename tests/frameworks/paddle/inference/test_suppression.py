"""A detector's non-maximum suppression, which must give exactly the plain predictor's results."""

import numpy as np
import paddle
import pytest

from tests.frameworks.paddle.inference.predictors import Net, configure, export, optimised, predict

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")

# In the order of Paddle's arguments.
USUAL = {"score": 0.1, "per_class": 40, "kept": 30, "overlap": 0.4, "normalized": True, "eta": 1.0, "background": -1}
CHANGES = [{}, {"kept": -1}, {"kept": 0}, {"per_class": -1, "kept": 900}, {"per_class": 3}, {"per_class": 0}]
CHANGES += [{"normalized": False}, {"eta": 0.9, "overlap": 0.8, "kept": 200}, {"background": 1}, {"score": 2.0}]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_against_the_plain_predictor(tmp_path, change):
    def body(net, boxes, scores):
        return paddle._C_ops.multiclass_nms3(boxes * net.one, scores, None, *(USUAL | change).values())

    prefix = export(Net(body, one=[1]), tmp_path / "model", [None, None, 4], [None, 5, None])
    stock, (ours, ops) = paddle.inference.create_predictor(configure(prefix, onednn=False)), optimised(prefix)
    assert (ops["suppress_boxes"], ops["multiclass_nms3"]) == (1, 0)
    generator = np.random.default_rng(0)
    for samples, count in [(3, 150), (1, 64), (2, 1)]:
        corners = generator.integers(0, 12, (samples, count, 2))
        # Some are empty or inside out, and many scores are equal.
        boxes = np.concatenate([corners, corners + generator.integers(-1, 9, corners.shape)], -1).astype(np.float32)
        scores = generator.random((samples, 5, count), np.float32).round(1)
        scores[0, 2, 0], scores[0, 3, -1] = np.nan, 1.5
        scores[1:2] = 0
        for got, wanted in zip(predict(ours, boxes, scores), predict(stock, boxes, scores), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
