// Global tensors: the SBP signatures that follow from an op's shardable axes, and each rank's offset.
#include "adapter.h"
#include "oneflow/core/common/balanced_splitter.h"
#include "splits.h"

namespace lightop {
namespace {

void add_signature(const Frame& frame, const Split& split, user_op::SbpContext* context) {
  const OpSpec& op = frame.op();
  auto signature = context->NewBuilder();
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (frame.input(i).dtype == LIGHTOP_NONE) continue;
    const user_op::OpArg argument(op.inputs[i].name, 0);
    split.inputs[i] == kNone ? signature.Broadcast(argument) : signature.Split(argument, split.inputs[i]);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (!frame.produces(i)) continue;
    const user_op::OpArg argument(op.outputs[i].name, 0);
    split.outputs[i] == kNone ? signature.PartialSum(argument) : signature.Split(argument, split.outputs[i]);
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
  for (const Split& split : list_splits(frame)) {
    // Any levels of a mesh may take it, so it must suit all the ranks.
    if (split.groups % context->parallel_num() == 0) add_signature(frame, split, context);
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
