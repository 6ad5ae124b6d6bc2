"""Which op each layer wraps, and how to build one."""

from dataclasses import dataclass, field

from tests.ops import SPECS

ROW_NORM_LAYERS = {
    "LayerNorm": "layernorm",
    "AddLn": "ln_add_dropout",
    "LnDropout": "ln_dropout",
    "LnAddDropout": "ln_add_dropout",
    "LnAddDropoutBias": "ln_add_dropout_bias",
    "LnDropPath": "ln_droppath",
    "RMSNorm": "rmsnorm",
    "RMSNormAdd": "rn_add_dropout",
    "RMSNormDropout": "rn_dropout",
    "RMSNormAddDropout": "rn_add_dropout",
    "RMSNormAddDropoutBias": "rn_add_dropout_bias",
}
LOSS_LAYERS = {"CTCLoss": "loss_ctc", "RNNTLoss": "loss_rnnt"}
# tests/ops/test_original_lightop.py has these.
ORIGINAL_NAMES = ("RMSNormTorch", "ReluDropout", "AttnMaskType", "fuseactmode")
QUANTISED_LAYERS = ("W8A8Linear", "MoEGemm", "FusedExperts")
QUANTISED_FUNCTIONS = (
    *("quantize_per_token", "gemm_w8a8", "moe_gemm_w8a8", "moe_gemm_w4a8", "moe_gemm_w4a16"),
    *("fused_experts", "pack_experts", "ExpertWeights"),
)
# Paddle's names for a batch norm's state.
_ALIASES = {"running_mean": "_mean", "running_var": "_variance"}


@dataclass(frozen=True)
class LayerSpec:
    name: str
    op: str
    arguments: tuple  # of the constructor
    inputs: tuple[str, ...]
    options: dict = field(default_factory=dict)  # of the op, that give what the layer does in evaluation
    state: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None
    keywords: dict = field(default_factory=dict)  # of the constructor

    def __str__(self):
        return self.name

    def make(self, driver):
        return driver.place(getattr(driver.api.nn, self.name)(*self.arguments, **self.keywords))

    def case_and_layer(self, driver):
        spec, layer = SPECS[self.op], self.make(driver)
        without = [name for name in spec.optional if name not in (*self.inputs, *self.state)]
        options = self.options | ({"training": False} if "training" in spec.option_names else {})
        case = spec.case(self.shape, without=without, **options)
        for name in self.state:
            driver.assign(getattr(layer, name if hasattr(layer, name) else _ALIASES[name]), case.tensors[name])
        return case, layer


_AFFINE = ("weight", "bias")
_BATCH = (*_AFFINE, "running_mean", "running_var")
_TANH, _GROUPS = {"approximate": "tanh"}, {"num_groups": 3, "eps": 0.25}
_LEAKY = {"act": "leaky_relu", "act_param": 0.5}
_ATTENTION = "scale_mask_softmax_dropout"

LAYERS = {
    layer.name: layer
    for layer in (
        LayerSpec("DropPath", "droppath", (0.25,), ("x",)),
        LayerSpec("AddDropout", "add_dropout", (0.25,), ("x", "residual")),
        LayerSpec("FuseBiasDropoutAdd", "bias_dropout_add", (0.25,), ("x", "bias", "residual")),
        LayerSpec("FuseBiasGelu", "bias_gelu", (), ("x", "bias")),
        LayerSpec("FuseBiasSwiGLU", "bias_swiglu", (), ("x", "bias")),
        LayerSpec("SwiGLU", "swiglu", (), ("gate", "up")),
        LayerSpec("GeGLU", "geglu", ("tanh",), ("gate", "up"), _TANH),
        LayerSpec("FuseSoftmax", "softmax", (), ("x",)),
        LayerSpec("FuseLogSoftmax", "log_softmax", (True, 1), ("x",), {"dim": 1, "out_dtype": "float32"}),
        LayerSpec(
            "FusedScaleMaskSoftmax",
            _ATTENTION,
            (False, False, "causal", True, None, True, 0.75),
            ("x", "masked_out"),
            {"causal": True},
        ),
        LayerSpec(
            "FusedScaleMaskSoftmaxDropout",
            _ATTENTION,
            (False, False, "padding", True, None, True, None, 0.25),
            ("x", "masked_out"),
            {"scale": 1.0},
        ),
        LayerSpec("GroupNorm", "groupnorm", (3, 6, 0.25), ("x",), _GROUPS, _AFFINE),
        LayerSpec("GNSilu", "gn_silu", (3, 6, 0.25), ("x",), _GROUPS, _AFFINE),
        LayerSpec("CeluGN", "celu_gn", (3, 6, 0.25, 2.0), ("x",), _GROUPS | {"alpha": 2.0}, _AFFINE),
        LayerSpec("FuseBatchNormRelu1d", "bn_relu", (6,), ("x",), {}, _BATCH, (4, 6)),
        LayerSpec("FuseBatchNormRelu2d", "bn_relu", (6,), ("x", "residual"), {}, _BATCH),
        LayerSpec("FuseBatchNormRelu3d", "bn_relu", (6,), ("x",), {}, _BATCH, (2, 6, 2, 3, 2)),
        LayerSpec("FuseBatchNormAct2d", "bn_act", (6,), ("x",), _LEAKY, _BATCH, keywords=_LEAKY),
    )
}
