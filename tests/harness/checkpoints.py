"""Random quantised experts, and their tensors as each checkpoint format stores them."""

from dataclasses import dataclass

import numpy as np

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


@dataclass
class Experts:
    bits: int
    values: np.ndarray  # [E, N, K], signed
    scale: np.ndarray  # [E, N, groups], exact in every float dtype
    zeros: np.ndarray
    g_idx: np.ndarray  # [E, K]

    @staticmethod
    def random(shape, bits=4, group=None, asymmetric=False, shuffled=False, seed=0):
        rng, (experts, outs, ins), half = np.random.default_rng(seed), shape, 1 << (bits - 1)
        g_idx = np.tile(np.arange(ins, dtype=np.int32) // (group or ins), (experts, 1))
        per_group = experts, outs, g_idx.max() + 1
        return Experts(
            bits,
            rng.integers(-half, half, shape, np.int8),
            np.float32(rng.integers(32, 128, per_group) / (512 * half)),
            rng.integers(-half, half, per_group, np.int8) * np.int8(asymmetric),
            rng.permuted(g_idx, axis=1) if shuffled else g_idx,
        )

    def dequantized(self):
        scale, zeros = (np.take_along_axis(each, self.g_idx[:, None], 2) for each in (self.scale, self.zeros))
        return (self.values.astype(np.float64) - zeros) * scale

    def stored(self, format="plain"):
        """The tensors that pack_experts takes."""
        bits, half = self.bits, 1 << (self.bits - 1)
        values, zeros = self.values.astype(np.int64) + half, self.zeros.astype(np.int64) + half
        is_shuffled = (np.diff(self.g_idx) < 0).any()
        tensors = {"g_idx": self.g_idx} if is_shuffled or format.startswith("gptq") else {}
        if format in ("plain", "compressed-tensors"):
            weight, zero_point = (
                (self.values, self.zeros) if format == "plain" else (words(values, bits, 2), words(zeros, bits, 1))
            )
            return (
                tensors
                | {"weight": weight, "scale": self.scale}
                | ({"zero_point": zero_point} if self.zeros.any() else {})
            )
        order = AWQ_COLUMNS if format == "awq" else None
        weight = words(values, bits, 1 if format == "awq" else 2, order)
        zero_point = words((zeros - (format == "gptq")) % (2 * half), bits, 1, order)
        turned = {"weight": weight, "scale": self.scale, "zero_point": zero_point}
        return tensors | {name: array.swapaxes(1, 2) for name, array in turned.items()}

    def packed(self, driver, format="plain", scale_dtype="float32", **options):
        """An option may stand in for a tensor, as an array or as anything else."""
        arguments = {"bits": self.bits, "format": format} | self.stored(format) | options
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
