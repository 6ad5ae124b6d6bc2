// Preloaded into OneFlow's tests, to close a race in OneFlow 0.9.0 that small graphs on a busy machine hit.
//
// OneFlow starts a graph's run, and only then adds it to a queue. A run that ends first pops the empty queue, which
// corrupts the heap. Here each pop waits for its push.
#include <dlfcn.h>
#include <semaphore.h>

#define ENQUEUE "_ZN7oneflow2vm19LazyJobStreamPolicy14EnqueueNNGraphERKSt10shared_ptrINS_9NNGraphIfEE"
#define DEQUEUE "_ZN7oneflow2vm19LazyJobStreamPolicy14DequeueNNGraphEv"

struct Policy {
  const void* vtable;
};

void enqueue(Policy* policy, const void* graph) asm(ENQUEUE);
void dequeue(Policy* policy) asm(DEQUEUE);

namespace {

sem_t queued_runs;
[[gnu::constructor]] void start_empty() { sem_init(&queued_runs, 0, 0); }

// Python loads OneFlow's library where RTLD_NEXT does not look, so it is found by the policy's vtable.
template <class Function>
Function* original(const Policy& policy, const char* name) {
  Dl_info library;
  dladdr(policy.vtable, &library);
  return reinterpret_cast<Function*>(dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name));
}

}  // namespace

void enqueue(Policy* policy, const void* graph) {
  static const auto push = original<decltype(enqueue)>(*policy, ENQUEUE);
  push(policy, graph);
  sem_post(&queued_runs);
}

void dequeue(Policy* policy) {
  static const auto pop = original<decltype(dequeue)>(*policy, DEQUEUE);
  while (sem_wait(&queued_runs) != 0) {  // a signal came first
  }
  pop(policy);
}
