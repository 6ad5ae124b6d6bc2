/* The C interface of liblightop.so.
 *
 * A call takes three steps: lightop_infer describes the outputs, lightop_workspace_size says how much
 * scratch memory is needed, and lightop_run does the work in memory that the caller owns. No function
 * throws, allocates device memory or synchronises, and all may be called from any thread.
 *
 * Every struct begins with its own size. Zero a struct, set struct_size to its sizeof, then fill it:
 * later releases only append fields, and zero is each new field's default. */
#ifndef LIGHTOP_H_
#define LIGHTOP_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LIGHTOP_API __attribute__((visibility("default")))
#define LIGHTOP_MAX_RANK 16
/* A rank, extent or dtype that is not known yet. lightop_infer and lightop_tell accept it. */
#define LIGHTOP_UNKNOWN (-1)

typedef enum lightop_status {
  LIGHTOP_OK = 0,
  LIGHTOP_INVALID_VALUE = 1, /* a wrong shape or value, or a malformed call */
  LIGHTOP_INVALID_TYPE = 2,  /* a wrong dtype */
  LIGHTOP_UNSUPPORTED = 3,   /* a valid call that this build or this machine cannot run */
  LIGHTOP_FAILED = 4         /* the driver or the system reported an error */
} lightop_status;

/* Values of a dtype field. Those that no op accepts are here so that errors can name them. */
enum {
  LIGHTOP_NONE = 0,
  LIGHTOP_FLOAT32 = 1,
  LIGHTOP_FLOAT16 = 2,
  LIGHTOP_BFLOAT16 = 3,
  LIGHTOP_FLOAT64 = 4,
  LIGHTOP_INT8 = 5,
  LIGHTOP_UINT8 = 6,
  LIGHTOP_INT16 = 7,
  LIGHTOP_INT32 = 8,
  LIGHTOP_INT64 = 9,
  LIGHTOP_BOOL = 10,
  LIGHTOP_COMPLEX64 = 11,
  LIGHTOP_COMPLEX128 = 12,
  LIGHTOP_OTHER_DTYPE = 13,
  LIGHTOP_FLOAT8_E4M3FN = 14, /* finite up to 448, with no infinities */
  LIGHTOP_FLOAT8_E5M2 = 15
};

/* Values of an `act` attribute. The comments say what `act_param` means to those that read it. */
enum {
  LIGHTOP_ACT_IDENTITY = 0,
  LIGHTOP_ACT_RELU = 1,
  LIGHTOP_ACT_RELU6 = 2,
  LIGHTOP_ACT_CLIPPED_RELU = 3, /* the ceiling */
  LIGHTOP_ACT_LEAKY_RELU = 4,   /* the slope below zero */
  LIGHTOP_ACT_SOFTRELU = 5,
  LIGHTOP_ACT_ABS = 6,
  LIGHTOP_ACT_POWER = 7, /* the exponent */
  LIGHTOP_ACT_SIGMOID = 8,
  LIGHTOP_ACT_TANH = 9,
  LIGHTOP_ACT_SILU = 10,
  LIGHTOP_ACT_GELU = 11,
  LIGHTOP_ACT_GELU_TANH = 12,
  LIGHTOP_ACT_HARDSWISH = 13,
  LIGHTOP_ACT_HARDSIGMOID = 14 /* the slope */
};

/* In a HIP build, LIGHTOP_CUDA is an AMD or Hygon card. */
enum { LIGHTOP_CPU = 0, LIGHTOP_CUDA = 1 };

enum { LIGHTOP_ISA_AUTO = 0, LIGHTOP_ISA_BASELINE = 1, LIGHTOP_ISA_AVX2 = 2, LIGHTOP_ISA_AVX512 = 3 };

/* A view of memory on the call's device. A NULL view, or one of dtype LIGHTOP_NONE, is an absent tensor.
 * Inputs may have any strides. An op writes only to those that its signature marks, such as running statistics.
 * Those and the outputs overlap nothing. Outputs have the strides that lightop_infer gives them: dense, and
 * row-major unless `channels_last` is set. */
typedef struct lightop_tensor {
  size_t struct_size;
  void* data; /* aligned to one element */
  int32_t dtype;
  int32_t rank;
  int64_t shape[LIGHTOP_MAX_RANK];
  int64_t strides[LIGHTOP_MAX_RANK]; /* in elements */
} lightop_tensor;

/* A named option. The op's declaration decides which value is read. */
typedef struct lightop_attr {
  size_t struct_size;
  const char* name;
  int64_t integer; /* integers, booleans, enums and dtypes */
  double real;     /* rounded to float32, the widest that every framework can store */
} lightop_attr;

/* Tensors come in the op's declared order, and trailing absent ones may be left out. Attributes come in
 * any order, and those left out take their defaults. Later releases only append tensors that may be absent, and
 * add attributes whose defaults change nothing. */
typedef struct lightop_call {
  size_t struct_size;
  const char* op;
  const lightop_tensor* const* inputs;
  size_t num_inputs;
  lightop_tensor* const* outputs;
  size_t num_outputs;
  const lightop_attr* const* attrs;
  size_t num_attrs;
} lightop_call;

typedef void (*lightop_task)(void* closure, int64_t index);
/* Runs task(closure, i) for each i in [0, count), on any threads, and returns when all have finished. */
typedef void (*lightop_parallel_for)(void* pool, int64_t count, lightop_task task, void* closure);

/* Where a call runs. A NULL context means the calling CPU thread, without a workspace. */
typedef struct lightop_context {
  size_t struct_size;
  int32_t device;
  int32_t device_index;
  void* stream; /* a cudaStream_t, or in a HIP build a hipStream_t */
  void* workspace;
  size_t workspace_size;
  lightop_parallel_for parallel_for; /* NULL runs on the calling thread. Results do not depend on it. */
  void* pool;
  int32_t cpu_isa;
  /* For a shard of a distributed tensor, so that dropout draws the whole tensor's mask: the rank of the
   * op's result, its global extents, and the shard's position in them. Rank 0 means no sharding. */
  int32_t shard_rank;
  const int64_t* global_shape;
  const int64_t* shard_offset;
} lightop_context;

typedef struct lightop_verdict {
  size_t struct_size;
  int32_t supported;  /* a kernel of this build can run the call */
  int32_t profitable; /* and it is expected to beat the framework's own operators */
  char reason[512];
} lightop_verdict;

/* Checks the inputs and attributes, and writes each output's dtype, shape and strides. An output that
 * this call does not produce gets LIGHTOP_NONE. Reads no data. */
LIGHTOP_API lightop_status lightop_infer(const lightop_call* call);

/* The bytes of workspace that lightop_run needs. Depends on shapes, strides and the device, never on
 * addresses, so data may still be NULL. The workspace needs no alignment and no initial contents. */
LIGHTOP_API lightop_status lightop_workspace_size(const lightop_call* call, const lightop_context* context,
                                                  size_t* bytes);

/* Runs the op, or on a GPU enqueues it. A refused call writes no output. */
LIGHTOP_API lightop_status lightop_run(const lightop_call* call, const lightop_context* context);

/* The teller: can this build run the call on this kind of device, and is it worth it? It needs no
 * outputs and touches no device. A call that would be refused is a verdict, not an error. */
LIGHTOP_API lightop_status lightop_tell(const lightop_call* call, int32_t device, lightop_verdict* verdict);

/* The message of this thread's latest failure. It stays valid until the thread's next failure. */
LIGHTOP_API const char* lightop_last_error(void);

LIGHTOP_API const char* lightop_version(void);

/* The GPU architectures of this build, such as "80,90", or "gfx906" for HIP. Empty for a CPU-only build. */
LIGHTOP_API const char* lightop_cuda_archs(void);

/* Whether kernels can run on this CUDA device; if not, lightop_last_error says why. */
LIGHTOP_API lightop_status lightop_check_cuda_device(int32_t device_index);

/* The widest instruction set that this build has and this host can run. A default build has the narrower ones too. */
LIGHTOP_API int32_t lightop_cpu_isa(void);

#ifdef __cplusplus
}
#endif

#endif /* LIGHTOP_H_ */
