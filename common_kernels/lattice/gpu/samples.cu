#include "gpu/block_reducer.cuh"
#include "lattice/gpu/samples.cuh"

namespace lightop::lattice::gpu {
namespace {

// One block, so that the order of the sum is fixed.
__global__ void __launch_bounds__(kMaxReducedThreads)
    write_losses(const Sample* samples, int count, int64_t count_in_mean, Reduction reduction, float* losses,
                 float* loss) {
  float sum = 0;
  for (int index = threadIdx.x; index < count; index += kMaxReducedThreads) {
    const Sample sample = samples[index];
    const float own = reduction.zero_infinity && sample.loss() == INFINITY ? 0 : sample.loss();
    losses[index] = own;
    sum += own * weight_in_loss(reduction.mean, count_in_mean, reduction.divides_by_labels ? sample.labels : 0);
  }
  sum_over_block(sum);
  if (threadIdx.x == 0) *loss = reduction.mean && count_in_mean == 0 ? NAN : sum;
}

}  // namespace

void enqueue_losses(const Sample* samples, Reduction reduction, const Tensor& losses, const Tensor& loss,
                    const Launch& launch) {
  const int count = losses.size(0);
  enqueue<write_losses>({dim3(1), dim3(kMaxReducedThreads)}, launch, samples, count,
                        samples_in_mean(launch.context(), 0, count), reduction, losses.data<float>(),
                        loss.data<float>());
}

}  // namespace lightop::lattice::gpu
