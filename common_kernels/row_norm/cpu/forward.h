// The forward of a row norm on the CPU, for any kernel that begins with one.
#pragma once

#include <memory>

#include "generated/row_norm_args.h"
#include "simd/row_bands.h"

namespace lightop::row_norm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

// The kernel's own class stays local to its file. Otherwise GCC inlines less of it, and short rows take longer.
class RowWriter {
 public:
  virtual ~RowWriter() = default;
  // `y` stands in for that of the arguments.
  virtual void write(int64_t row, const StridedRows& y) const = 0;
};

// Takes its workspace. `args` must outlast it.
std::unique_ptr<RowWriter> row_writer(const RowNormArgs& args, Launch& launch);

}  // namespace lightop::row_norm::LIGHTOP_ISA
