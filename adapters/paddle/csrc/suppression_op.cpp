// A detector's non-maximum suppression, with the results of Paddle's multiclass_nms3.
//
// Paddle suppresses each class to the end, and then keeps the best few boxes of all. A box's fate depends only on
// better ones, so here the boxes of all classes are taken best first, and the work stops when enough have been kept.
#include <queue>

#include "pass_ops.h"

namespace lightop::pass_ops {
namespace {

constexpr int64_t kCorners = 4;  // left, top, right, bottom

struct SuppressionOptions {
  float least_score;
  int most_per_class, most_kept;  // negative for no limit
  float most_overlap;
  bool is_normalised;  // otherwise a box includes its last row and column of pixels
  float decay;         // of the overlap that is allowed, with each box that a class keeps
  int background;
};

float intersection_over_union(const float* a, const float* b, bool is_normalised) {
  if (b[0] > a[2] || b[2] < a[0] || b[1] > a[3] || b[3] < a[1]) return 0;
  const float edge = is_normalised ? 0 : 1;
  auto area = [&](const float* box) {
    return box[2] < box[0] || box[3] < box[1] ? 0 : (box[2] - box[0] + edge) * (box[3] - box[1] + edge);
  };
  const float shared =
      (std::min(a[2], b[2]) - std::max(a[0], b[0]) + edge) * (std::min(a[3], b[3]) - std::max(a[1], b[1]) + edge);
  return shared / (area(a) + area(b) - shared);
}

struct Candidate {
  // Of equal scores, the earlier class and then the earlier box is the better.
  bool operator<(const Candidate& other) const {
    return std::tie(score, other.label, other.box) < std::tie(other.score, label, box);
  }

  float score;
  int64_t label, box;
};

// For each class, the boxes that it keeps, best first. The queue has only the best that is left in each run of scores.
std::vector<std::vector<int64_t>> suppress(const float* boxes, const float* scores, int64_t classes, int64_t count,
                                           const SuppressionOptions& options) {
  constexpr int64_t kRun = 64;
  std::priority_queue<Candidate> queue;
  auto offer_next_in_run = [&](const Candidate& last, int64_t first) {
    const float* own = scores + last.label * count;
    Candidate best{options.least_score, last.label, -1};
    for (int64_t box = first; box < std::min(first + kRun, count); ++box) {
      if (own[box] > best.score && Candidate{own[box], last.label, box} < last) best.score = own[box], best.box = box;
    }
    if (best.box >= 0) queue.push(best);
  };
  for (int64_t label = 0; label < classes; ++label) {
    if (label == options.background) continue;
    for (int64_t first = 0; first < count; first += kRun) offer_next_in_run({INFINITY, label, -1}, first);
  }

  std::vector<std::vector<int64_t>> kept(classes);
  std::vector<int64_t> tried(classes, 0);
  std::vector<float> allowed(classes, options.most_overlap);
  for (int64_t total = 0; !queue.empty() && total != options.most_kept;) {
    const Candidate candidate = queue.top();
    const int64_t label = candidate.label;
    queue.pop();
    if (tried[label] == options.most_per_class) continue;
    ++tried[label];
    offer_next_in_run(candidate, candidate.box / kRun * kRun);
    const bool stands_apart = std::all_of(kept[label].begin(), kept[label].end(), [&](int64_t better) {
      return intersection_over_union(boxes + candidate.box * kCorners, boxes + better * kCorners,
                                     options.is_normalised) <= allowed[label];
    });
    if (!stands_apart) continue;
    kept[label].push_back(candidate.box), ++total;
    if (options.decay < 1 && allowed[label] > 0.5) allowed[label] *= options.decay;
  }
  return kept;
}

template <class Number>
paddle::Tensor tensor_of(const std::vector<Number>& values, const Ints& shape) {
  paddle::Tensor tensor = paddle::empty(shape, phi::CppTypeToDataType<Number>::Type(), phi::CPUPlace());
  if (!values.empty()) std::copy(values.begin(), values.end(), tensor.data<Number>());
  return tensor;
}

void suppress_boxes(Kernel* kernel) {
  const Floats boxes(kernel->InputAt(0)), scores(kernel->InputAt(1));
  require(scores.shape.size() == 3 && boxes.shape == Ints{scores.shape[0], scores.shape[2], kCorners},
          "boxes must be [samples, boxes, 4], and their scores [samples, classes, boxes]");
  const SuppressionOptions options{kernel->AttrAt<float>(0), kernel->AttrAt<int>(1),  kernel->AttrAt<int>(2),
                                   kernel->AttrAt<float>(3), kernel->AttrAt<bool>(4), kernel->AttrAt<float>(5),
                                   kernel->AttrAt<int>(6)};
  const int64_t samples = scores.shape[0], classes = scores.shape[1], count = scores.shape[2];
  std::vector<float> detections;
  std::vector<int> indices, counts;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const float *own_boxes = boxes.data + sample * count * kCorners,
                *own_scores = scores.data + sample * classes * count;
    const auto kept = suppress(own_boxes, own_scores, classes, count, options);
    counts.push_back(0);
    for (int64_t label = 0; label < classes; ++label) {
      for (const int64_t box : kept[label]) {
        detections.insert(detections.end(), {static_cast<float>(label), own_scores[label * count + box]});
        detections.insert(detections.end(), own_boxes + box * kCorners, own_boxes + (box + 1) * kCorners);
        indices.push_back(sample * count + box), ++counts.back();
      }
    }
  }
  const int64_t total = indices.size();
  kernel->ValidateAndAssignOutputs(
      {tensor_of(detections, {total, 2 + kCorners}), tensor_of(indices, {total, 1}), tensor_of(counts, {samples})});
}

const auto registered_suppression =
    paddle::OpMetaInfoBuilder("lightop_suppress_boxes", 0)
        .Inputs({"boxes", "scores"})
        .Outputs({"detections", "indices", "counts"})
        .Attrs({"score_threshold: float", "nms_top_k: int", "keep_top_k: int", "nms_threshold: float",
                "normalized: bool", "nms_eta: float", "background_label: int"})
        .SetKernelFn(suppress_boxes)
        .SetInferShapeFn([](auto&, auto&, auto&) { return std::vector<Ints>{{-1, 2 + kCorners}, {-1, 1}, {-1}}; })
        .SetInferDtypeFn(
            [](auto&, auto&, auto&) { return std::vector{DataType::FLOAT32, DataType::INT32, DataType::INT32}; });

}  // namespace
}  // namespace lightop::pass_ops
