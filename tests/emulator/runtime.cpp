#include <cstring>
#include <iterator>

#include "cuda.h"
#include "hip/hip_runtime_api.h"
#include "lightop.h"
#include "runtime/gpu_features.h"
#include "scheduler.h"

struct Card {
  int arch, multiprocessors, shared_bytes;
};

// For tests to read and to set.
struct Contexts {
  int current;  // a card, or -1 for none
  int created;  // a bit for each card
};
LIGHTOP_API Contexts lightop_emulated_contexts = {-1, 0};

namespace {

// By device index, as tests/drivers/c_driver.py names them. On the small ones, small tensors already take
// several turns of each loop.
#ifdef LIGHTOP_WITH_HIP
constexpr Card kCards[] = {{0, 4, 64 << 10}};
#else
constexpr Card kCards[] = {{86, 1, 99 << 10}, {90, 8, 227 << 10}, {90, 132, 227 << 10}};
#endif

Contexts& contexts = lightop_emulated_contexts;
int last_set = 0;

int current_device() { return contexts.current >= 0 ? contexts.current : last_set; }

// As in CUDA, any use of a card creates its context and makes that current.
const Card& use_card(int device = current_device()) {
  contexts.current = device, contexts.created |= 1 << device;
  return kCards[device];
}

}  // namespace

cudaError_t cudaGetDevice(int* device) { return *device = current_device(), cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= static_cast<int>(std::size(kCards))) return cudaErrorInvalidDevice;
  return use_card(last_set = device), cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = contexts.current >= 0 ? &kCards[contexts.current] : nullptr, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return contexts.current = context ? context - kCards : -1, CUDA_SUCCESS; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int) {
  if (std::strcmp(name, "cuCtxGetCurrent") == 0) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (std::strcmp(name, "cuCtxSetCurrent") == 0) *function = reinterpret_cast<void*>(cuCtxSetCurrent);
  if (std::strcmp(name, "cuTensorMapEncodeTiled") == 0) *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  const Card& card = kCards[device];
  const int values[] = {card.arch / 10, card.arch % 10, card.multiprocessors, card.shared_bytes};
  return *value = values[name], cudaSuccess;
}

hipError_t hipGetDeviceCount(int* count) { return *count = std::size(kCards), hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  const Card& card = kCards[device];
  return *properties = {"gfx906:sramecc+:xnack-", card.multiprocessors, size_t(card.shared_bytes)}, hipSuccess;
}

int emulated_arch() { return use_card().arch; }

cudaError_t cudaOccupancyMaxActiveClusters(int* count, void (*)(), const cudaLaunchConfig_t* config) {
  return *count = use_card().multiprocessors / config->gridDim.x, cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  return std::memset(data, value, bytes), cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device" : "invalid launch configuration";
}

cudaError_t launch_emulated(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const dim3 blocks = config.gridDim;
  const unsigned threads = config.blockDim.x * config.blockDim.y;
  const bool has_clusters = config.numAttrs > 0 && config.attrs->id == cudaLaunchAttributeClusterDimension;
  const unsigned cluster_size = has_clusters ? config.attrs->val.clusterDim.x : 1;
  const Card& card = use_card();
  const bool valid = blocks.x >= 1 && blocks.x < 1u << 31 && std::min(blocks.y, blocks.z) >= 1 &&
                     std::max(blocks.y, blocks.z) <= 65535 && threads >= 1 && threads <= 1024 &&
                     threads % emulator::kLanes == 0 && blocks.x % cluster_size == 0 &&
                     cluster_size <= (card.arch >= 90 ? 8 : 1) && config.dynamicSmemBytes <= size_t(card.shared_bytes);
  // HIP counts a grid's threads in 32 bits.
  if (!valid || (lightop::kIsHip && uint64_t{blocks.x} * config.blockDim.x > UINT32_MAX))
    return cudaErrorInvalidConfiguration;
  emulator::run_grid(blocks, config.blockDim, cluster_size, config.dynamicSmemBytes, kernel);
  return cudaSuccess;
}
