#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr uint32_t kStaticWindow = 16 << 10;  // shared addresses below this stand for static variables
constexpr char kPoison = '\xFF';

struct Barrier {
  int arrived = 0;
  uint32_t generation = 0;
};

struct Warp {
  Barrier barrier;
  LaneWords values[2][kLanes];
};

struct Block {
  dim3 index;
  Barrier barriers[16];
  std::vector<Warp> warps;
  std::vector<char> statics, dynamic;
};

struct Copy {
  char* target;
  const char* source;
  int source_bytes, bytes, batch;
};

struct Fiber {
  void* resume[5];
  dim3 index;
  int number;
  Block* block;
  bool done;
  const uint32_t* awaited;
  uint32_t awaited_old;
  std::deque<Copy> copies;
  int batches;

  bool is_ready() const { return !done && (!awaited || *awaited != awaited_old); }
};

std::deque<Fiber> fibers;
Fiber* running;
void* scheduler[5];
std::vector<Block> cluster;
Barrier cluster_barrier;
const std::function<void()>* kernel;
const char* statics_base;
bool backwards;

// The compiler's own jumps, which unlike swapcontext make no system call.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void switch_to(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void run_kernels_forever() {
  while (true) {
    switch_to(running->resume, scheduler);
    (*kernel)();
    running->done = true;
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void add_fiber() {
  running = &fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_kernels_forever, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void meet(Barrier& barrier, int count) {
  if (++barrier.arrived < count) return wait_for_change(barrier.generation);
  barrier.arrived = 0, ++barrier.generation;
}

int in_order(int index, int count) { return backwards ? count - 1 - index : index; }

// Returns whether any lane ran.
bool run_warp(int warp) {
  for (bool ever = false;; ever = true) {
    bool ran = false;
    for (int lane = 0; lane < kLanes; ++lane) {
      running = &fibers[warp * kLanes + in_order(lane, kLanes)];
      if (!running->is_ready()) continue;
      threadIdx = running->index, blockIdx = running->block->index;
      running->awaited = nullptr;
      switch_to(scheduler, running->resume);
      ran = true;
    }
    if (!ran) return ever;
  }
}

void run_cluster(dim3 first, size_t shared_bytes) {
  const int block_threads = blockDim.x * blockDim.y, threads = block_threads * cluster.size();
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    fiber.number = i % block_threads, fiber.block = &cluster[i / block_threads];
    fiber.index = {fiber.number % blockDim.x, fiber.number / blockDim.x, 0};
    fiber.done = false, fiber.awaited = nullptr;
  }
  for (Block& block : cluster) {
    block.index = first, ++first.x;
    block.warps.resize(block_threads / kLanes);
    block.statics.assign(kStaticWindow, kPoison);
    block.dynamic = std::vector<char>(shared_bytes, kPoison);
  }
  for (bool ran = true; ran;) {
    ran = false;
    for (int warp = 0; warp < threads / kLanes; ++warp) ran |= run_warp(in_order(warp, threads / kLanes));
  }
  for (int i = 0; i < threads; ++i) {
    if (!fibers[i].done) crash("threads wait at a barrier that others never reach");
    if (!fibers[i].copies.empty()) crash("a thread ended with copies in flight");
  }
}

}  // namespace

void crash(const char* reason) {
  std::fprintf(stderr, "emulated GPU: %s\n", reason);
  std::abort();
}

void run_grid(dim3 blocks, dim3 threads, int cluster_size, size_t shared_bytes, const std::function<void()>& body) {
  while (fibers.size() < threads.x * threads.y * cluster_size) add_fiber();
  gridDim = blocks, blockDim = threads, kernel = &body, statics_base = nullptr;
  // By a multiplicative hash, since simple alternation would give each kernel of an op the same order every time.
  static uint32_t launches;
  backwards = ++launches * 0x9E3779B9u >> 31;
  cluster.assign(cluster_size, {});
  const int across = blocks.x / cluster_size;
  for (unsigned row = 0; row < blocks.y * blocks.z; ++row) {
    const unsigned yz = in_order(row, blocks.y * blocks.z);
    for (int x = 0; x < across; ++x)
      run_cluster(dim3(in_order(x, across) * cluster_size, yz % blocks.y, yz / blocks.y), shared_bytes);
  }
}

int own_lane() { return running->number % kLanes; }

const LaneWords* share(const LaneWords& own) {
  Warp& warp = running->block->warps[running->number / kLanes];
  LaneWords* values = warp.values[warp.barrier.generation % 2];
  values[own_lane()] = own;
  meet(warp.barrier, kLanes);
  return values;
}

void sync_block(int barrier, int threads) {
  if (barrier > 15 || threads % kLanes != 0) crash("a barrier has a number over 15, or counts part of a warp");
  meet(running->block->barriers[barrier], threads);
}

void arrive_at_barrier(int number, int threads) {
  Barrier& barrier = running->block->barriers[number];
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.generation;
}

void sync_cluster() { meet(cluster_barrier, blockDim.x * blockDim.y * cluster.size()); }

void wait_for_change(const uint32_t& word) {
  running->awaited = &word, running->awaited_old = word;
  switch_to(running->resume, scheduler);
}

char* dynamic_shared_memory() { return running->block->dynamic.data(); }

uint32_t shared_address(const void* pointer) {
  const char* bytes = static_cast<const char*>(pointer);
  const size_t offset = bytes - dynamic_shared_memory();
  if (offset < running->block->dynamic.size()) return kStaticWindow + offset;
  if (!statics_base) statics_base = bytes - kStaticWindow / 2;
  return bytes - statics_base;
}

char* shared_pointer(uint32_t address) { return shared_pointer_in_block(address, running->block - cluster.data()); }

char* shared_pointer_in_block(uint32_t address, int block) {
  return address < kStaticWindow ? &cluster.at(block).statics.at(address)
                                 : &cluster.at(block).dynamic.at(address - kStaticWindow);
}

void copy_later(char* target, const char* source, int source_bytes, int bytes) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(target) | (source_bytes > 0 ? reinterpret_cast<uintptr_t>(source) : 0);
  if (addresses % bytes != 0) crash("an asynchronous copy is misaligned");
  std::memset(target, kPoison, bytes);
  running->copies.push_back({target, source, source_bytes, bytes, running->batches});
}

void end_copy_batch() { ++running->batches; }

void finish_copies(int batches_left) {
  for (auto& copies = running->copies; !copies.empty() && copies[0].batch < running->batches - batches_left;
       copies.pop_front()) {
    const Copy& copy = copies[0];
    // The hardware may read the whole chunk, however little of it is wanted.
    if (copy.source_bytes > 0) std::memcpy(copy.target, copy.source, copy.bytes);
    std::memset(copy.target + copy.source_bytes, 0, copy.bytes - copy.source_bytes);
  }
}

}  // namespace emulator
