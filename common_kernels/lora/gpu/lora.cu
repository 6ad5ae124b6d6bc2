// LoRA's update on a GPU: two sweeps each way, or else the baseline. Alignment is known only when the call runs, so the
// workspace has room for both.
#include "gpu/launch.cuh"
#include "lora/gpu/baseline.cuh"
#include "lora/gpu/sweep.cuh"

namespace lightop::lora::gpu {
namespace {

struct Extents {
  template <class Args>
  explicit Extents(const Args& args)
      : rows(args.x.rows()), rank(args.a.size(0)), ins(args.a.size(1)), outs(args.b.size(0)) {}

  int64_t rows, rank, ins, outs;
};

using Matrices = std::initializer_list<Matrix>;

bool can_sweep(const Extents& n, Dtype dtype, Matrices wide) {
  constexpr int64_t kMostElements = int64_t{1} << 40;  // so that blocks can be counted in 31 bits
  if (!suits_tensor_cores(dtype, n.rank, n.ins, n.outs) || std::min({n.rows, n.rank, n.ins, n.outs}) == 0) return false;
  if (n.rows > kMostElements / std::max<int64_t>({n.ins, n.outs, kStripColumns})) return false;
  return std::all_of(wide.begin(), wide.end(),
                     [&](const Matrix& each) { return !each || (each.dtype == dtype && each.row_bytes % 16 == 0); });
}

bool are_aligned(Matrices wide) {
  return std::all_of(wide.begin(), wide.end(), [](const Matrix& each) { return is_aligned(each.data, 16); });
}

template <class Args>
bool needs_two_terms(const Args& args) {
  return !args.rounds_factors && (args.a.dtype() != args.x.dtype() || args.b.dtype() != args.x.dtype());
}

Fragments projection_of(const Split& split, Launch& launch) {
  const int64_t size = split.steps * split.tiles * kStepSums;
  return {launch.take<float>(split.strips, size), split.strips, size};
}

Fragments gradient_of(const Split& split, Launch& launch) {
  const int64_t size = int64_t{split.strips} * split.tiles * kStripSums;
  return {launch.take<float>(split.bands, size), split.bands, size};
}

Strided narrow_temporary(const Extents& n, Launch& launch) {
  return {reinterpret_cast<char*>(launch.take<float>(n.rows, n.rank)), n.rank, 1, LIGHTOP_FLOAT32};
}

}  // namespace

void lora(const LoraArgs& args, Launch& launch) {
  const Extents n(args);
  const Mask mask(args, launch.context());
  const float scale = scale_of(args);
  const AsMatrix x(args.x, launch), residual(args.residual, launch);
  const Matrix y = dense_matrix(args.y), saved = dense_matrix(args.hidden);
  const Strided a = Strided::of(args.a), b = Strided::of(args.b);
  const Strided hidden = saved ? strided(saved) : narrow_temporary(n, launch);
  if (!launch.sizing()) x.prepare(launch), residual.prepare(launch);

  if constexpr (kHasTensorCores) {
    const bool precise = needs_two_terms(args);
    if (const Matrices wide = {x.matrix(), residual.matrix(), y}; can_sweep(n, args.x.dtype(), wide)) {
      Sweep down{split_sweep(n.rows, n.ins, n.rank, false, launch), y.dtype, a, precise, x.matrix()};
      Sweep up{split_sweep(n.rows, n.outs, n.rank, false, launch), y.dtype, b.transposed(), precise, residual.matrix()};
      up.narrow = down.projection = projection_of(down.split, launch);
      down.mask = mask;
      up.hidden = saved, up.target = y, up.scale = scale, up.adds = static_cast<bool>(args.residual);
      if (!launch.sizing() && are_aligned(wide)) return enqueue_sweep(down, launch), enqueue_sweep(up, launch);
    }
  }
  if (launch.sizing()) return;
  enqueue_plain_product({hidden, strided(x.matrix()), a, n.rows, n.rank, n.ins}, launch, mask, Masked::kLeft);
  enqueue_plain_product({strided(y), hidden, b, n.rows, n.outs, n.rank, scale, strided(residual.matrix())}, launch);
}

void lora_backward(const LoraBackwardArgs& args, Launch& launch) {
  const Extents n(args);
  const Mask mask(args, launch.context());
  const float scale = scale_of(args);
  const bool goes_on = args.grad_x || args.grad_a;
  const AsMatrix grad_y(args.grad_y, launch), x(args.grad_a ? args.x : Tensor{}, launch), saved(args.hidden, launch);
  const Matrix grad_x = dense_matrix(args.grad_x);
  const Strided a = Strided::of(args.a), b = Strided::of(args.b), incoming = strided(grad_y.matrix());
  const Strided grad_a = Strided::of(args.grad_a), grad_b = Strided::of(args.grad_b);
  const Strided grad_hidden = goes_on ? narrow_temporary(n, launch) : Strided{};
  if (!launch.sizing()) {
    grad_y.prepare(launch), x.prepare(launch), saved.prepare(launch);
    enqueue_plain_product({strided(dense_matrix(args.grad_residual)), {}, {}, n.rows, n.outs, 0, 1, incoming}, launch);
  }

  if constexpr (kHasTensorCores) {
    const bool precise = needs_two_terms(args);
    const Dtype dtype = args.x.dtype();
    if (const Matrices wide = {grad_y.matrix(), x.matrix(), grad_x}; can_sweep(n, dtype, wide)) {
      Sweep up{split_sweep(n.rows, n.outs, n.rank, bool(grad_b), launch), dtype, b.transposed(), precise,
               grad_y.matrix()};
      Sweep down{split_sweep(n.rows, n.ins, n.rank, bool(grad_a), launch), dtype, a, precise, x.matrix()};
      up.hidden = saved.matrix(), down.target = grad_x, down.scale = scale, down.mask = mask;
      if (goes_on) down.narrow = up.projection = projection_of(up.split, launch);
      if (grad_b) up.gradient = gradient_of(up.split, launch);
      if (grad_a) down.gradient = gradient_of(down.split, launch);
      if (!launch.sizing() && are_aligned(wide)) {
        if (goes_on || grad_b) enqueue_sweep(up, launch);
        if (goes_on) enqueue_sweep(down, launch);
        return enqueue_factor_gradients({down.gradient, grad_a, down.split.width},
                                        {up.gradient, grad_b.transposed(), up.split.width}, n.rank, scale, launch);
      }
    }
  }
  if (launch.sizing()) return;
  const Strided hidden = strided(saved.matrix());
  enqueue_plain_product({grad_b, incoming.transposed(), hidden.transposed(), n.outs, n.rank, n.rows, scale}, launch);
  enqueue_plain_product({grad_hidden, incoming, b.transposed(), n.rows, n.rank, n.outs}, launch);
  enqueue_plain_product({strided(grad_x), grad_hidden, a.transposed(), n.rows, n.ins, n.rank, scale}, launch, mask,
                        Masked::kResult);
  enqueue_plain_product(
      {grad_a, grad_hidden.transposed(), strided(x.matrix()).transposed(), n.rank, n.ins, n.rows, scale}, launch, mask,
      Masked::kTransposedRight);
}

}  // namespace lightop::lora::gpu
