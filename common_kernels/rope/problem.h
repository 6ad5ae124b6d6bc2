// The rotary embedding, as all devices see it. Within a head, each of the first `rotary` columns has a partner:
//
//   forward   y[c] = n[c] * cos[c] + n[partner(c)] * sign(c) * sin[c]
//   backward  grad_n[c] = grad_y[c] * cos[c] + grad_y[partner(c)] * sign(partner(c)) * sin[partner(c)]
//
// The sign is negative for the first of a pair, and n is x, or its RMS norm times the weight. So without the norm,
// backward is forward with each pair's sines swapped.
#pragma once

#include "generated/rope_append_args.h"
#include "generated/rope_args.h"
#include "generated/rope_backward_args.h"

namespace lightop::rope {

// A tensor in any layout, or a table, which all heads share. Strides are in bytes.
struct Heads {
  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE char* address(int64_t sample, int64_t position, int64_t head) const {
    return data + sample * sample_stride + position * position_stride + head * head_stride;
  }

  char* data = nullptr;
  int64_t sample_stride = 0, position_stride = 0, head_stride = 0, column_stride = 0;
  Dtype dtype = LIGHTOP_NONE;
};

// The work on q, or on k.
struct Side {
  int64_t heads = 0;     // none, if nothing of this side is wanted
  Heads source, target;  // x and y, or their gradients the other way round
  Heads saved;           // x, in a norm's backward
  Tensor weight, grad_weight;
};

constexpr int kSides = 2;

struct Settings {
  Heads cos, sin;
  int64_t depth, rotary;
  bool is_backward, interleaved, normalises;
  float eps, weight_offset;
};

class Problem : public Settings {
 public:
  explicit Problem(const RopeArgs& args) : Problem(args, false) { add_forward_sides(args); }
  explicit Problem(const RopeAppendArgs& args) : Problem(args, false) { add_forward_sides(args); }
  explicit Problem(const RopeBackwardArgs& args) : Problem(args, true) {
    add_side(sides[0], args.grad_y_q, args.grad_q, args.q, args.q_weight, args.grad_q_weight);
    add_side(sides[1], args.grad_y_k, args.grad_k, args.k, args.k_weight, args.grad_k_weight);
  }

  int64_t tokens() const { return samples * positions; }
  bool has_work() const { return sides[0].heads > 0 || sides[1].heads > 0; }
  Heads as_heads(const Tensor& tensor) const;

  Side sides[kSides];
  int64_t samples = 0, positions = 0;

 private:
  template <class Args>
  Problem(const Args& args, bool backward) : sample_axis_(args.batch_axis), head_axis_(args.head_axis) {
    cos = as_table(args.cos), sin = as_table(args.sin);
    depth = 0, rotary = args.cos.width();
    is_backward = backward, interleaved = args.interleaved, normalises = args.normalises;
    eps = args.eps, weight_offset = args.weight_offset;
  }

  template <class Args>
  void add_forward_sides(const Args& args) {
    add_side(sides[0], args.q, args.y_q, {}, args.q_weight, {});
    add_side(sides[1], args.k, args.y_k, {}, args.k_weight, {});
  }
  void add_side(Side& side, const Tensor& source, const Tensor& target, const Tensor& saved, const Tensor& weight,
                const Tensor& grad_weight);
  static Heads as_table(const Tensor& tensor);
  int position_axis() const { return 3 - sample_axis_ - head_axis_; }

  int sample_axis_, head_axis_;
};

// The slot of a cache that a position goes to, or -1. `first` is that of position 0, and may be any number.
LIGHTOP_HOST_DEVICE int64_t slot_of(int64_t first, int64_t position, int64_t slots) {
  return first >= -position && first < slots - position ? first + position : -1;
}

}  // namespace lightop::rope
