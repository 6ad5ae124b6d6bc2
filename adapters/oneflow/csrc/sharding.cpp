// Global tensors: the SBP signatures that follow from an op's shardable axes, and each rank's offset.
#include "adapter.h"
#include "oneflow/core/common/balanced_splitter.h"

namespace lightop {
namespace {

int from_start(int axis, int rank) { return axis < 0 ? axis + rank : axis; }

// The axis of `tensor` that matches the `index`-th of a run in `reference`, or kNone.
int matching_axis(const lightop_tensor& tensor, Place place, const lightop_tensor& reference, int index) {
  if (place.kind == Place::kNowhere) return kNone;
  const int full_rank = place.kind == Place::kBroadcasts ? reference.rank : tensor.rank;
  const int axis = from_start(place.first_axis, full_rank) + index - (full_rank - tensor.rank);
  return place.kind == Place::kAt || (axis >= 0 && tensor.shape[axis] != 1) ? axis : kNone;
}

// The same where an op moves axes. Each has four bits of `order`.
int moved_axis(Place place, uint64_t order, int index) {
  if (place.kind == Place::kRestored) return order >> 4 * index & 15;
  int axis = 0;
  while (static_cast<int>(order >> 4 * axis & 15) != index) ++axis;
  return axis;
}

// Whether each rank would get just the groups that its part of the axis needs. Any levels of a mesh may split it.
bool keeps_groups_whole(Frame& frame, const ShardSpec& shard, int64_t extent, int64_t ranks) {
  for (size_t i = 0; i < shard.inputs.size(); ++i) {
    const lightop_tensor& tensor = frame.input(i);
    if (shard.inputs[i].kind != Place::kGroups || tensor.dtype == LIGHTOP_NONE) continue;
    const int64_t groups = tensor.shape[from_start(shard.inputs[i].first_axis, tensor.rank)];
    if (groups != 1 && groups != extent && groups % ranks != 0) return false;
  }
  return true;
}

void add_signature(Frame& frame, const ShardSpec& shard, int index, user_op::SbpContext* context) {
  const OpSpec& op = frame.op();
  auto axis_of = [&](const lightop_tensor& tensor, Place place) {
    if (place.kind == Place::kReordered || place.kind == Place::kRestored) {
      return moved_axis(place, frame.attr(place.order_attr).integer, index);
    }
    return matching_axis(tensor, place, frame.input(shard.reference), index);
  };
  auto signature = context->NewBuilder();
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (frame.input(i).dtype == LIGHTOP_NONE) continue;
    const user_op::OpArg argument(op.inputs[i].name, 0);
    const int axis = axis_of(frame.input(i), shard.inputs[i]);
    axis == kNone ? signature.Broadcast(argument) : signature.Split(argument, axis);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (!frame.produces(i)) continue;
    const user_op::OpArg argument(op.outputs[i].name, 0);
    const int axis = axis_of(frame.output(i), shard.outputs[i]);
    axis == kNone ? signature.PartialSum(argument) : signature.Split(argument, axis);
  }
  signature.Build();
}

}  // namespace

// OneFlow adds the signature in which everything is broadcast.
of::Maybe<void> list_signatures(const OpSpec& op, user_op::SbpContext* context) {
  Frame frame(op);
  read_attrs(context, frame);
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (!context->user_op_conf().has_input(op.inputs[i].name, 0)) continue;
    const auto& tensor = context->LogicalTensorDesc4InputArgNameAndIndex(op.inputs[i].name, 0);
    frame.set_input(i, nullptr, kOneFlowDtypes.to_core(tensor.data_type()), tensor.shape().NumAxes(),
                    tensor.shape().data());
  }
  frame.infer();
  for (const ShardSpec& shard : op.shards) {
    const int rank = frame.input(shard.reference).rank,
              first = from_start(shard.inputs[shard.reference].first_axis, rank);
    const int whole = op.whole_axis == kNone ? kNone : from_start(frame.attr(op.whole_axis).integer, rank);
    const int count = shard.other_axes == kNone ? 1 : rank - shard.other_axes;
    for (int index = 0; index < count; ++index) {
      const int64_t extent = frame.input(shard.reference).shape[first + index];
      if (first + index == whole || !keeps_groups_whole(frame, shard, extent, context->parallel_num())) continue;
      add_signature(frame, shard, index, context);
    }
  }
  return of::Maybe<void>::Ok();
}

std::shared_ptr<Shard> find_shard(const OpSpec& op, user_op::KernelCacheContext* context) {
  if (op.shards.empty() || context->parallel_ctx().parallel_num() == 1) return nullptr;
  // The core is told about the first result. A gradient op may leave that out, and its reference then stands in.
  const bool has_result = std::any_of(context->outputs().begin(), context->outputs().end(),
                                      [&](const auto& output) { return output.first == op.outputs[0].name; });
  const char* name = has_result ? op.outputs[0].name : op.inputs[op.shards[0].reference].name;
  const of::Shape& shape = context->LogicalTensorDesc4ArgNameAndIndex(name, 0)->shape();
  const of::NdSbp& nd_sbp = context->NdSbp4ArgNameAndIndex(name, 0);
  const of::Shape& mesh = *context->parallel_desc().hierarchy();

  auto shard = std::make_shared<Shard>();
  shard->global_shape.assign(shape.begin(), shape.end());
  shard->offset.resize(shape.NumAxes());
  std::vector<int64_t> extents = shard->global_shape;
  for (int level = 0; level < nd_sbp.sbp_parallel_size(); ++level) {
    if (!nd_sbp.sbp_parallel(level).has_split_parallel()) continue;
    const int64_t axis = nd_sbp.sbp_parallel(level).split_parallel().axis();
    const int64_t coordinate = context->parallel_ctx().parallel_id() / mesh.Count(level + 1) % mesh.At(level);
    const of::Range part = of::BalancedSplitter(extents[axis], mesh.At(level)).At(coordinate);
    shard->offset[axis] += part.begin();
    extents[axis] = part.size();
  }
  return shard;
}

}  // namespace lightop
