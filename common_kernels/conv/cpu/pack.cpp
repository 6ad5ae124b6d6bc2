// Packs a weight into panels of output channels. Threads take bands of panels, and write each in order.
#include "conv/cpu/elements.h"
#include "conv/problem.h"
#include "generated/conv_pack_args.h"
#include "simd/row_bands.h"

namespace lightop::conv::LIGHTOP_ISA {

void conv_pack(const ConvPackArgs& args, Launch& launch) {
  const Tensor& packed = args.packed;
  if (launch.sizing() || packed.elements() == 0) return;
  const Filter filter(args.weight);
  const int64_t panel_size = packed.elements() / packed.size(0);
  for_each_in_parallel(packed.size(0), panel_size, launch, [&](int64_t panel) {
    int64_t target = panel * panel_size;
    for (int64_t ky = 0; ky < packed.size(1); ++ky) {
      for (int64_t kx = 0; kx < packed.size(2); ++kx) {
        for (int64_t i = 0; i < packed.size(3); ++i) {
          for (int64_t o = panel * args.lanes; o < (panel + 1) * args.lanes; ++o) {
            const bool real = o < args.weight.size(0);
            const float value = real ? load_element(filter.data, filter.dtype, filter.offset(o, ky, kx, i)) : 0;
            store_element(packed.data(), packed.dtype(), target++, value);
          }
        }
      }
    }
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
