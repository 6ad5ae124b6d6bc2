// What the cross-entropy kernels of every device make of a row of logits.
//
// A row's loss follows from four terms, and the terms of a row's parts combine into the whole's. So a vocabulary that
// is split across devices, or made a block at a time, needs only those to move.
//
// An ignored row is never read, and its loss and gradient are zero. Both are NaN for a row whose target is no class.
#pragma once

#include <cfloat>
#include <cmath>

#include "runtime/rows.h"

namespace lightop::cross_entropy {

// Of logits that have been capped. The defaults are those of no logits at all.
struct Terms {
  float largest = -FLT_MAX;
  float sum = 0;     // of exp(logit - largest)
  float target = 0;  // the target's logit, if it is among them
  float total = 0;   // of the logits
};

// A loss's derivatives by the terms. `largest` is only a point of reference, and counts as a constant.
struct Slopes {
  float sum, target, total;
};

// A tensor that has a value for each row, or for each part of each row, or several. It may be absent.
class PerRow {
 public:
  PerRow() = default;
  PerRow(const Tensor& tensor, int inner_axes) : data_(tensor.data()), dtype_(tensor.dtype()) {
    if (!tensor) return;
    bytes_ = dtype_bytes(dtype_);
    row_offset_ = RowIndexer(tensor.shape(), tensor.strides(), tensor.rank() - inner_axes);
    if (inner_axes > 0) stride_ = tensor.stride(-1);
    if (inner_axes > 1) part_stride_ = tensor.stride(-2);
  }

  // Dense, with `count` values for each of several rows.
  PerRow(float* data, int64_t count)
      : data_(reinterpret_cast<char*>(data)), dtype_(LIGHTOP_FLOAT32), bytes_(4), stride_(1) {
    const int64_t several = 2;
    row_offset_ = RowIndexer(&several, &count, 1);
  }

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype_ != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE Dtype dtype() const { return dtype_; }
  LIGHTOP_HOST_DEVICE char* address(int64_t row, int64_t part = 0, int index = 0) const {
    return data_ + (row_offset_(row) + part * part_stride_ + index * stride_) * bytes_;
  }

  LIGHTOP_HOST_DEVICE int64_t integer(int64_t row) const {
    const char* at = address(row);
    return dtype_ == LIGHTOP_INT64 ? *reinterpret_cast<const int64_t*>(at) : *reinterpret_cast<const int32_t*>(at);
  }
  LIGHTOP_HOST_DEVICE float float32(int64_t row, int64_t part, int index) const {
    return *reinterpret_cast<const float*>(address(row, part, index));
  }
  LIGHTOP_HOST_DEVICE Terms terms(int64_t row, int64_t part) const {
    return {float32(row, part, 0), float32(row, part, 1), float32(row, part, 2), float32(row, part, 3)};
  }

 private:
  char* data_ = nullptr;
  Dtype dtype_ = LIGHTOP_NONE;
  int bytes_ = 0;
  RowIndexer row_offset_;
  int64_t part_stride_ = 0, stride_ = 0;
};

struct Objective {
  Objective() = default;
  template <class Args>
  Objective(const Args& args, int64_t classes)
      : classes(classes), smoothing(args.label_smoothing), z_loss(args.z_loss) {}

  LIGHTOP_HOST_DEVICE bool is_class(int64_t target) const { return target >= 0 && target < classes; }

  // What is switched off must not meet an infinity.
  LIGHTOP_HOST_DEVICE float loss(const Terms& terms, int64_t target) const {
    if (!is_class(target)) return NAN;
    const float log_sum = logf(terms.sum), log_partition = terms.largest + log_sum;
    float loss = terms.largest - terms.target + log_sum;
    if (smoothing > 0) loss = (1 - smoothing) * loss + smoothing * (terms.largest - terms.total / classes + log_sum);
    return z_loss > 0 ? loss + z_loss * log_partition * log_partition : loss;
  }

  LIGHTOP_HOST_DEVICE Slopes slopes(float largest, float sum, int64_t target, float incoming) const {
    if (!is_class(target)) return {NAN, NAN, NAN};
    const float of_log_sum = z_loss > 0 ? 1 + 2 * z_loss * (largest + logf(sum)) : 1;
    return {incoming * of_log_sum / sum, incoming * (smoothing - 1), -incoming * smoothing / classes};
  }

  int64_t classes = 0;
  float smoothing = 0, z_loss = 0;
};

// Some consecutive logits of a row.
struct Segment {
  int64_t row, part, first, count;
  int64_t target;
  int64_t target_column;  // counted from `first`, or -1 if it is elsewhere
  bool is_ignored;
};

// The logits, with each row cut into `parts` nearly equal segments.
struct Segments {
  template <class Args>
  explicit Segments(const Args& args, const Tensor& class_ids = {}, int64_t parts = 1)
      : logits(args.logits),
        targets(args.targets, 0),
        class_ids(class_ids, 0),
        rows(args.logits.rows()),
        classes(args.logits.width()),
        parts(parts),
        ignore_index(args.ignore_index),
        softcap(args.softcap),
        inverse_cap(softcap != 0 ? 1 / softcap : 0) {}

  LIGHTOP_HOST_DEVICE int64_t count() const { return rows * parts; }

  LIGHTOP_HOST_DEVICE Segment operator[](int64_t index) const {
    Segment own{index, 0, 0, classes, 0, -1, false};
    if (parts > 1) {
      const int64_t shortest = classes / parts, longer = classes % parts;
      own.row = index / parts, own.part = index % parts;
      own.first = shortest * own.part + (own.part < longer ? own.part : longer);
      own.count = shortest + (own.part < longer);
    }
    own.target = targets.integer(own.row);
    own.is_ignored = own.target == ignore_index;
    // Unsigned, so that any target and any ids may be subtracted.
    const uint64_t first_class = class_ids && own.count > 0 ? class_ids.integer(own.first) : 0;
    const uint64_t column = own.target - first_class;
    if (column < static_cast<uint64_t>(own.count)) own.target_column = column;
    return own;
  }

  StridedRows logits;
  PerRow targets, class_ids;
  int64_t rows, classes, parts, ignore_index;
  float softcap, inverse_cap;  // zero for none
  bool needs_total = true;     // of the terms
};

// Where a segment's terms go: to `terms` as they are, or else into its row's loss.
struct Measurements {
  LIGHTOP_HOST_DEVICE void record(const Segment& segment, int64_t index, const Terms& own) const {
    if (terms) terms[index] = own;
    if (losses) losses[index] = segment.is_ignored ? 0 : objective.loss(own, segment.target);
    if (stats) stats[2 * index] = own.largest, stats[2 * index + 1] = own.sum;
  }

  Objective objective;
  float *losses, *stats;
  Terms* terms;
};

// A segment's gradient is `sum * exp(logit - largest) + total`, plus `target` at the target, times the cap's slope.
struct Gradient {
  float largest;
  Slopes slopes;
};

// The gradients that come in for each row's loss and for their sum. `load(address, dtype)` reads any kind of float.
struct Incoming {
  Incoming() = default;
  template <class Args>
  explicit Incoming(const Args& args)
      : each(args.grad_losses, 0), of_sum(args.grad_loss.data()), dtype_of_sum(args.grad_loss.dtype()) {}

  template <class Load>
  LIGHTOP_KERNEL_CODE float at(int64_t row, Load load) const {
    return constant + (each ? load(each.address(row), each.dtype()) : 0) + (of_sum ? load(of_sum, dtype_of_sum) : 0);
  }

  PerRow each;
  const char* of_sum = nullptr;
  Dtype dtype_of_sum = LIGHTOP_NONE;
  float constant = 0;
};

// What backward works a segment's gradient out from: the gradient of its terms, or else that of its row's loss.
struct GradientSource {
  template <class Args>
  static GradientSource of_losses(const Args& args) {
    return {PerRow(args.stats, 1), {}, Incoming(args), Objective(args, args.logits.width())};
  }
  static GradientSource of_unit_gradients(const Measurements& measured) {
    Incoming ones;
    ones.constant = 1;
    return {PerRow(measured.stats, 2), {}, ones, measured.objective};
  }
  template <class Args>
  static GradientSource of_terms(const Args& args) {
    return {PerRow(args.terms, 2), PerRow(args.grad_terms, 2), {}, {}};
  }

  template <class Load>
  LIGHTOP_KERNEL_CODE Gradient at(const Segment& segment, Load load) const {
    const float largest = saved.float32(segment.row, segment.part, 0);
    if (!grad_terms) {
      const float sum = saved.float32(segment.row, 0, 1);
      return {largest, objective.slopes(largest, sum, segment.target, incoming.at(segment.row, load))};
    }
    auto slope = [&](int term) {
      return load(grad_terms.address(segment.row, segment.part, term), grad_terms.dtype());
    };
    return {largest, {slope(1), slope(2), slope(3)}};
  }

  PerRow saved, grad_terms;
  Incoming incoming;
  Objective objective;
};

// The losses of rows that are known by the terms of their parts.
struct PartedRows {
  template <class Args>
  explicit PartedRows(const Args& args)
      : terms(args.terms, 2),
        targets(args.targets, 0),
        rows(args.targets.elements()),
        parts(args.terms.size(-2)),
        ignore_index(args.ignore_index),
        objective(args, args.class_count) {}

  LIGHTOP_HOST_DEVICE Terms whole(int64_t row) const {
    Terms all;
    for (int64_t part = 0; part < parts; ++part) all.largest = fmaxf(all.largest, terms.float32(row, part, 0));
    for (int64_t part = 0; part < parts; ++part) {
      const Terms own = terms.terms(row, part);
      all.sum += own.sum * expf(own.largest - all.largest), all.target += own.target, all.total += own.total;
    }
    return all;
  }

  LIGHTOP_HOST_DEVICE float loss(int64_t row) const {
    const int64_t target = targets.integer(row);
    return target == ignore_index ? 0 : objective.loss(whole(row), target);
  }

  // Calls write(part, slopes).
  template <class Write>
  LIGHTOP_KERNEL_CODE void differentiate(int64_t row, float incoming, Write write) const {
    const int64_t target = targets.integer(row);
    const Terms all = whole(row);
    const Slopes slopes = objective.slopes(all.largest, all.sum, target, incoming);
    for (int64_t part = 0; part < parts; ++part) {
      const float share = expf(terms.float32(row, part, 0) - all.largest);
      write(part, target == ignore_index ? Slopes{} : Slopes{slopes.sum * share, slopes.target, slopes.total});
    }
  }

  PerRow terms, targets;
  int64_t rows, parts, ignore_index;
  Objective objective;
};

}  // namespace lightop::cross_entropy
