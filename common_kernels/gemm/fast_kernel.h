// What a teller's rule may ask about the GEMM.
#pragma once

namespace lightop::gemm {

// Up to this many rows have a kernel that only streams the other operand.
constexpr int kFewRows = 4;

// Whether every GPU of this machine runs Hopper's kernel, since the teller is not told which of them a call is for.
#ifdef LIGHTOP_WITH_CUDA
bool has_fast_kernel();
#else
inline bool has_fast_kernel() { return false; }
#endif

}  // namespace lightop::gemm
