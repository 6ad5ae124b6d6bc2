"""Quantised experts as each checkpoint format stores them."""

import numpy as np

from tests.ops.quant_gemm.weights import Kind, Weights

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # of each word, from its low bits up


def words(fields, bits, axis, order=None):
    """Packs unsigned fields into int32 along an axis, which is padded with zeros."""
    count, fields = 32 // bits, np.moveaxis(fields, axis, -1).astype(np.int64)
    fields = np.pad(fields, [(0, 0), (0, 0), (0, -fields.shape[-1] % count)])
    total = sum(fields[..., source::count] << bits * place for place, source in enumerate(order or range(count)))
    return np.moveaxis(total.astype(np.uint32).view(np.int32), -1, axis)


def on_device(driver, array, dtype=None):
    """Unlike a driver's own tensors, it keeps all 32 bits of an integer."""
    array = np.ascontiguousarray(array)
    if driver.framework == "paddle":
        tensor = driver.library.to_tensor(array, place="gpu" if driver.device == "cuda" else "cpu")
    else:
        tensor = driver.library.tensor(array, device=driver.device)
    return tensor.to(getattr(driver.library, dtype)) if dtype else tensor


class Experts(Weights):
    """Weights that every format can store: the scales are exact in each float dtype, and the zeros fit a field."""

    @staticmethod
    def random(shape, bits=4, group=None, asymmetric=False, shuffled=False, seed=0):
        rng, kind = np.random.default_rng(seed), Kind(bits, group or 0, asymmetric, shuffled)

        def scales(extents):
            return np.float32(rng.integers(32, 128, extents) / (512 * kind.half))

        return Experts.drawn(rng, shape, kind, scales, zero_range=(-kind.half, kind.half))

    def stored(self, format="plain"):
        """The tensors that pack_experts takes."""
        bits, half = self.kind.bits, self.kind.half
        values, zeros = self.values.astype(np.int64) + half, self.zeros.astype(np.int64) + half
        is_shuffled = (np.diff(self.g_idx) < 0).any()
        tensors = {"g_idx": self.g_idx} if is_shuffled or format.startswith("gptq") else {}
        if format in ("plain", "compressed-tensors"):
            weight, zero_point = (
                (self.values, self.zeros) if format == "plain" else (words(values, bits, 2), words(zeros, bits, 1))
            )
            return (
                tensors
                | {"weight": weight, "scale": self.scales}
                | ({"zero_point": zero_point} if self.zeros.any() else {})
            )
        order = AWQ_COLUMNS if format == "awq" else None
        weight = words(values, bits, 1 if format == "awq" else 2, order)
        zero_point = words((zeros - (format == "gptq_per_field")) % (2 * half), bits, 1, order)
        if format == "gptq":
            zero_point = zero_point - np.int32({4: 0x11111111, 8: 0x01010101}[bits])
        turned = {"weight": weight, "scale": self.scales, "zero_point": zero_point}
        return tensors | {name: array.swapaxes(1, 2) for name, array in turned.items()}

    def packed(self, driver, format="plain", scale_dtype="float32", **options):
        """An option may stand in for a tensor, as an array or as anything else."""
        arguments = {"bits": self.kind.bits, "format": format} | self.stored(format) | options
        for name, each in arguments.items():
            if isinstance(each, np.ndarray):
                arguments[name] = on_device(driver, each, scale_dtype if name == "scale" else None)
        return driver.api.pack_experts(**arguments)


def read_back(driver, experts):
    """The [E, N, K] weights that the kernels see, from their products with the identity."""
    identity = np.eye(experts.in_features, dtype=np.float32)
    ids = on_device(driver, np.tile(np.arange(experts.num_experts), (len(identity), 1)))
    if experts.bits == 4:
        y = driver.api.moe_gemm_w4a16(on_device(driver, identity), experts, ids)
    else:
        rows = on_device(driver, identity.astype(np.int8))
        y = driver.api.moe_gemm_w8a8(rows, 1.0, experts, ids, out_dtype=driver.library.float32)
    return driver.to_numpy(y).transpose(1, 2, 0)


def block(x, w1, w2, topk_weights, topk_ids):
    """fused_experts in float64, on dequantised weights."""
    gate, up = np.split(np.einsum("mh,mtih->mti", x, w1[topk_ids]), 2, axis=-1)
    return np.einsum("mti,mthi,mt->mh", gate / (1 + np.exp(-gate)) * up, w2[topk_ids], topk_weights * (topk_ids >= 0))
