// What the CPU and GPU convolution kernels agree on. With g the group of output channel o, and x zero outside the
// image,
//   y[n, oy, ox, o] = act(bias[o] + residual[n, oy, ox, o] + the sum over ky, kx, i of
//       x[n, oy * stride_h - pad_top + ky * dilation_h, ox * stride_w - pad_left + kx * dilation_w,
//         g * group_in_channels + i] * weight[o, i, ky, kx]) * out_scale + out_shift
#pragma once

#include "generated/conv_args.h"
#include "runtime/view.h"

namespace lightop::conv {

// An activation with its axes as [batch, height, width, channels], whatever the call's layout.
inline View as_nhwc(const ConvArgs& args, const Tensor& tensor) {
  return args.channel_axis == 1 ? View(tensor).with_axis_last(1) : View(tensor);
}

inline bool scales_result(const ConvArgs& args) { return args.out_scale != 1 || args.out_shift != 0; }

struct ConvShape {
  explicit ConvShape(const ConvArgs& args) {
    const int row_axis = args.channel_axis == 1 ? 2 : 1;
    batch = args.x.size(0), height = args.x.size(row_axis), width = args.x.size(row_axis + 1);
    in_channels = args.x.size(args.channel_axis), out_channels = args.y.size(args.channel_axis);
    out_height = args.y.size(row_axis), out_width = args.y.size(row_axis + 1);
    kernel_h = args.packed ? args.packed.size(1) : args.weight.size(2);
    kernel_w = args.packed ? args.packed.size(2) : args.weight.size(3);
    stride_h = args.stride_h, stride_w = args.stride_w;
    dilation_h = args.dilation_h, dilation_w = args.dilation_w;
    groups = args.groups;
    pad_top = args.same ? std::max<int64_t>(rows_reached() - height, 0) / 2 : args.pad_top;
    pad_left = args.same ? std::max<int64_t>(columns_reached() - width, 0) / 2 : args.pad_left;
  }

  LIGHTOP_HOST_DEVICE bool is_depthwise() const { return groups == in_channels && groups == out_channels; }
  LIGHTOP_HOST_DEVICE int64_t group_in_channels() const { return in_channels / groups; }
  LIGHTOP_HOST_DEVICE int64_t group_out_channels() const { return out_channels / groups; }
  LIGHTOP_HOST_DEVICE int64_t taps() const { return kernel_h * kernel_w; }
  LIGHTOP_HOST_DEVICE int64_t out_pixels() const { return batch * out_height * out_width; }
  // Of the result. An empty x can still give a result, of the bias and the residual.
  LIGHTOP_HOST_DEVICE bool is_empty() const { return out_pixels() * out_channels == 0; }
  // How much of the padded image the windows cover.
  LIGHTOP_HOST_DEVICE int64_t rows_reached() const {
    return (out_height - 1) * stride_h + (kernel_h - 1) * dilation_h + 1;
  }
  LIGHTOP_HOST_DEVICE int64_t columns_reached() const {
    return (out_width - 1) * stride_w + (kernel_w - 1) * dilation_w + 1;
  }

  int64_t batch, height, width, in_channels, out_channels, out_height, out_width;
  int64_t kernel_h, kernel_w, stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w, groups;
};

// An activation of any dtype, layout and strides. An absent one has dtype LIGHTOP_NONE. Offsets are in elements.
struct Image {
  Image(const ConvArgs& args, const Tensor& tensor) : data(tensor.data()), dtype(tensor.dtype()) {
    if (!tensor) return;
    const int row_axis = args.channel_axis == 1 ? 2 : 1;
    sample_stride = tensor.stride(0), channel_stride = tensor.stride(args.channel_axis);
    row_stride = tensor.stride(row_axis), column_stride = tensor.stride(row_axis + 1);
  }

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE int64_t offset(int64_t sample, int64_t row, int64_t column, int64_t channel) const {
    return sample * sample_stride + row * row_stride + column * column_stride + channel * channel_stride;
  }

  char* data;
  Dtype dtype;
  int64_t sample_stride = 0, row_stride = 0, column_stride = 0, channel_stride = 0;
};

// The weight in either form: [out, in / groups, kh, kw], which counts as panels of one lane, or packed as
// [panels, kh, kw, in / groups, lanes]. Offsets are in elements.
struct Filter {
  explicit Filter(const ConvArgs& args) : Filter(args.packed ? args.packed : args.weight) {}
  explicit Filter(const Tensor& tensor) : data(tensor.data()), dtype(tensor.dtype()), panel_stride(tensor.stride(0)) {
    if (tensor.rank() == 4) {
      channel_stride = tensor.stride(1), row_stride = tensor.stride(2), column_stride = tensor.stride(3);
    } else {
      row_stride = tensor.stride(1), column_stride = tensor.stride(2), channel_stride = tensor.stride(3);
      lanes = tensor.size(4), lane_stride = tensor.stride(4);
    }
  }

  // `in_channel` counts within the group.
  LIGHTOP_HOST_DEVICE int64_t offset(int64_t out_channel, int64_t ky, int64_t kx, int64_t in_channel) const {
    return out_channel / lanes * panel_stride + out_channel % lanes * lane_stride + ky * row_stride +
           kx * column_stride + in_channel * channel_stride;
  }

  const char* data;
  Dtype dtype;
  int64_t panel_stride, row_stride, column_stride, channel_stride, lanes = 1, lane_stride = 0;
};

}  // namespace lightop::conv
