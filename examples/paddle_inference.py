"""The one-line switch for Paddle Inference: the same answers, sooner.

Usage: python examples/paddle_inference.py
"""

import statistics
import tempfile
import time
from typing import Any

import numpy as np
import paddle

import lightop.paddle


def export_a_model(prefix: str) -> None:
    """Any exported model will do. This one has random weights, so its batch norms first learn their statistics."""
    paddle.seed(0)
    model = paddle.vision.models.mobilenet_v3_small()
    with paddle.no_grad():
        for _ in range(30):
            model(paddle.randn([2, 3, 64, 64]))
    model.eval()
    paddle.jit.save(model, prefix, input_spec=[paddle.static.InputSpec([None, 3, None, None])])


def create_predictor(prefix: str, with_lightop: bool) -> Any:
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.set_cpu_math_library_num_threads(2)
    config.disable_glog_info()
    if with_lightop:
        lightop.paddle.enable(config)  # the only change
    return paddle.inference.create_predictor(config)


def predict(predictor: Any, image: np.ndarray) -> np.ndarray:
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(image)
    predictor.run()
    return np.asarray(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu())


def main() -> None:
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        export_a_model(f"{folder}/model")
        predictors = {name: create_predictor(f"{folder}/model", name == "lightop") for name in ("stock", "lightop")}
    results = {}
    for name, predictor in predictors.items():
        seconds = []
        for _ in range(30):
            start = time.perf_counter()
            results[name] = predict(predictor, image)
            seconds.append(time.perf_counter() - start)
        print(f"{name:8}{statistics.median(seconds) * 1e3:6.2f} ms")
    error = np.abs(results["lightop"] - results["stock"]).max() / np.abs(results["stock"]).max()
    if not error <= 1e-4:
        raise SystemExit(f"The two predictors differ by {error:.1e} of the output's scale.")
    print(f"The two predictors agree, to {error:.1e} of the output's scale.")


if __name__ == "__main__":
    main()
