// What the CPU and GPU attention kernels agree on.
//
// For each sample and head, with q, k and v as matrices of a row for each position,
//   score = scale * q k^T, and with a soft cap c, c * tanh(score / c)
//   logit = score + bias + relative_bias[key - query + queries - 1], or minus infinity where a key is hidden
//   p = exp(logit) / (sum(exp(logit)) + exp(sink)), or zeros for a query that sees no key
//   y = dropout(p) v
// With g = dropout(grad_y v^T) and mean = sum(grad_y * y), backward is
//   grad_logit = p * (g - mean)
//   grad_score = grad_logit * (1 - tanh^2) with a soft cap
//   grad_sink = -mean * exp(sink) / that denominator, summed over the queries.
// A bias that is the same for all of a query's keys acts as the opposite change of its sink, and without one is idle.
// No kernel keeps the probabilities. Forward saves two numbers for each query, private to its device, from which
// backward makes them again.
//
// Samples are either padded, with a batch axis, or packed end to end along the rows ("varlen"). A Span says where one
// lies, and its Band which keys each query sees. Rows outside a span are never used, so they may hold NaN.
#pragma once

#include <cmath>

#include "attention/band.h"
#include "generated/attention_args.h"
#include "generated/attention_backward_args.h"
#include "runtime/dropout.h"
#include "runtime/gpu_features.h"

namespace lightop::attention {

constexpr int kMostTensorCoreDepth = 128;

// Whatever is not known counts as suiting them.
constexpr bool suits_tensor_cores(Dtype dtype, int64_t depth) {
  return kHasTensorCores && dtype != LIGHTOP_FLOAT32 && depth <= kMostTensorCoreDepth;
}

// A tensor as [batch, head, row, column], with strides in bytes. They are zero along axes that it broadcasts over.
struct HeadRows {
  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE char* address(int64_t batch, int64_t head, int64_t row = 0, int64_t column = 0) const {
    return data + batch * batch_bytes + head * head_bytes + row * row_bytes + column * column_bytes;
  }

  char* data = nullptr;
  int64_t batch_bytes = 0, head_bytes = 0, row_bytes = 0, column_bytes = 0;
  Dtype dtype = LIGHTOP_NONE;
};

// Where a call's tensors keep their batch and heads. Packed samples have no batch axis, and are [tokens, heads, depth].
struct AttentionLayout {
  bool is_varlen() const { return batch_axis < 0; }
  int row_axis() const { return is_varlen() ? 0 : 3 - batch_axis - head_axis; }
  HeadRows rows_of(const Tensor& tensor) const;
  // q, k or v for `part` 0, 1 or 2: `own`, or else that part of `packed`, which ends in [heads, 3 * depth] or in
  // [3, heads, depth].
  HeadRows rows_of(const Tensor& own, const Tensor& packed, int part) const;

  int batch_axis, head_axis;
};

// A mask, a bias or its gradient, with a row for each query and a column for each key.
HeadRows rows_of_scores(const Tensor& tensor);
// Its extent along an axis of [batch, heads, queries, keys], which is 1 if it lacks that.
int64_t score_extent(const Tensor& tensor, int axis);
// A relative bias, the sinks or their gradients, with one row for each head.
HeadRows rows_of_heads(const Tensor& tensor);

// Lengths or starts, in the memory of the device that runs the call.
struct Int32s {
  Int32s() = default;
  explicit Int32s(const Tensor& vector)
      : data(vector.data<const int32_t>()), stride(vector ? vector.stride(0) : 0), is_given(vector) {}

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return is_given; }
  LIGHTOP_HOST_DEVICE int32_t operator[](int64_t index) const { return data[index * stride]; }

  const int32_t* data = nullptr;
  int64_t stride = 0;
  bool is_given = false;
};

// A sample's rows of q and y, and of k and v. A padded sample's begin at 0.
template <class Int>
struct SpanOf {
  static constexpr int kInvalid = -1;

  // Not if its key length is out of range. It then has no keys.
  LIGHTOP_HOST_DEVICE bool is_valid() const { return keys != kInvalid; }
  // What a result holds where no pair of a query and a key adds to it. Adding this to every result does as well.
  LIGHTOP_HOST_DEVICE float filler() const { return is_valid() ? 0.f : NAN; }

  Int first_query, queries, first_key, keys;
};

using Span = SpanOf<int>;

struct AttentionProblem {
  AttentionProblem(const AttentionArgs& args, const lightop_context& context);
  AttentionProblem(const AttentionBackwardArgs& args, const lightop_context& context);

  LIGHTOP_HOST_DEVICE bool is_varlen() const { return query_starts.is_given; }
  LIGHTOP_HOST_DEVICE int64_t query_rows() const { return batch * heads * queries; }
  LIGHTOP_HOST_DEVICE int64_t offsets() const { return queries + keys - (queries + keys > 0); }

  // Int must hold queries + keys. For packed samples, `spans` must have been written.
  template <class Int = int>
  LIGHTOP_HOST_DEVICE SpanOf<Int> span(int64_t sample) const {
    if (is_varlen()) {
      const Span own = spans[sample];
      return {own.first_query, own.queries, own.first_key, own.keys};
    }
    const int64_t length = key_lengths ? key_lengths[sample] : keys;
    return {0, static_cast<Int>(queries), 0, static_cast<Int>(length >= 0 && length <= keys ? length : Span::kInvalid)};
  }

  template <class Int>
  LIGHTOP_HOST_DEVICE BandOf<Int> band(const SpanOf<Int>& span) const {
    return {span.queries, span.is_valid() ? span.keys : 0, causal, static_cast<Int>(window)};
  }

  // A padded sample's gradients of k and v go on past its last key, with its filler.
  template <class Int>
  LIGHTOP_HOST_DEVICE Int rows_of_key_gradients(const SpanOf<Int>& span) const {
    return is_varlen() ? span.keys : static_cast<Int>(keys);
  }

  // Whether a packed sample's starts are in range and in order, and it is no longer than the call says.
  LIGHTOP_HOST_DEVICE bool has_valid_starts(int64_t sample) const {
    auto fits = [sample](const Int32s& starts, int64_t longest, int64_t tokens) {
      const int64_t first = starts[sample], end = starts[sample + 1];
      return first >= 0 && first <= end && end <= tokens && end - first <= longest;
    };
    return fits(query_starts, queries, query_tokens) && fits(key_starts, keys, key_tokens);
  }
  LIGHTOP_HOST_DEVICE Span span_from_starts(int64_t sample) const {
    const int first_query = query_starts[sample], first_key = key_starts[sample];
    return {first_query, query_starts[sample + 1] - first_query, first_key, key_starts[sample + 1] - first_key};
  }

  // The index in dropout's mask of the first key of a query's sample. `row` is the query's, as in an address.
  // The mask is that of a tensor [batch, heads, queries, keys], or for packed samples [heads, query_tokens, keys].
  LIGHTOP_HOST_DEVICE uint64_t mask_index(int64_t sample, int64_t head, int64_t row) const {
    return ((first_global_head + sample * heads_per_sample + head) * query_tokens + row) * keys;
  }

  AttentionLayout layout;
  int64_t batch, heads, kv_heads;
  int64_t queries, keys;             // the most that a sample has
  int64_t query_tokens, key_tokens;  // the rows of q and of k, which are more only for packed samples
  int64_t depth, value_depth;        // of q and k, and of v and y
  int64_t group;                     // heads of q to each of k and v
  HeadRows q, k, v, y, masked_out, bias;
  HeadRows relative_bias;  // as one of the scores' shape, whose rows step backwards
  HeadRows sinks;          // at address(0, head)
  HeadRows stats;          // absent from a forward call that has no backward
  Int32s key_lengths, query_starts, key_starts;
  // Of packed samples, in the workspace. If any sample's starts are invalid, all are empty.
  Span* spans = nullptr;
  float scale;
  float softcap;          // 0 for none
  float scale_under_cap;  // scale / softcap
  bool causal;
  int64_t window;  // 0 for none, and for one that hides nothing
  Dropout dropout;
  uint64_t first_global_head, heads_per_sample;  // of dropout's mask, in which a shard is only a part

 private:
  template <class Args>
  void read(const Args& args, const lightop_context& context);
};

// Those that are not wanted are absent. All but grad_y have dense rows.
struct AttentionGradients {
  AttentionGradients(const AttentionBackwardArgs& args, const AttentionLayout& layout);

  HeadRows y, q, k, v, sinks;
};

// A result of a call on packed samples. The main kernels write only the tokens that some sample has. The others get
// zeros, and all get NaN if the starts are invalid.
struct TokenResult {
  // The tokens [first, end) that the main kernels write.
  struct Covered {
    int64_t first, end;
  };
  LIGHTOP_HOST_DEVICE Covered covered(int64_t samples, bool is_valid) const {
    return is_valid && samples > 0 ? Covered{starts[0], starts[samples]} : Covered{0, 0};
  }

  HeadRows rows;
  Int32s starts;
  int64_t tokens = 0, heads = 0, width = 0;
};

struct TokenResults {
  explicit TokenResults(const AttentionProblem& problem);
  TokenResults(const AttentionProblem& problem, const AttentionGradients& grads);

  TokenResult each[3];
};

}  // namespace lightop::attention
