// y = droppath(x * scale) + shift + residual on the CPU, where the scale and the shift may differ between samples.
// A task is a band of one sample's rows, so it reads each parameter once, and leaves one row of their gradients.
#include "elementwise/problem.h"
#include "generated/scale_add_args.h"
#include "generated/scale_add_backward_args.h"
#include "simd/row_bands.h"

namespace lightop::elementwise::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

struct Task {
  int64_t index, sample, first_row, end_row;
  float path;
};

class Tasks {
 public:
  template <class Args>
  Tasks(const Args& args, const Launch& launch)
      : masks_(args, args.x, launch.context(), /*whole_rows=*/true),
        shape_(args, masks_),
        bands_(shape_.rows, shape_.width),
        scale_(args.scale),
        adds_one_(args.adds_one) {}

  int64_t count() const { return shape_.samples * bands_.count(); }

  // Calls body(task, columns, factors) for each tile of a sample's parameters. x is multiplied by those factors.
  template <class Body>
  void run(const Launch& launch, Body body) const {
    for_each_in_parallel(count(), shape_.rows / bands_.count() * shape_.width, launch, [&](int64_t index) {
      const int64_t sample = index / bands_.count(), band = index % bands_.count(), first = sample * shape_.rows;
      const float path = masks_.drops_samples ? masks_.sample_multiplier(sample, masks_.dropout.seed()) : 1;
      const Task task{index, sample, first + bands_.begin(band), first + bands_.end(band), path};
      for_each_tile(sample, shape_.width, [&](const Tile& columns) {
        TileBuffer buffer;
        float* factors = buffer.values;
        const float *scale = read(scale_, columns, factors), offset = adds_one_;
        for_each_step(columns.count, [=](auto s) { s.store(factors, (s.load(scale) + offset) * path); });
        body(task, columns, factors);
      });
    });
  }

 private:
  Masks masks_;
  SampleRows shape_;
  RowBands bands_;
  StridedRows scale_;  // all its rows are the same one, if the samples share it
  bool adds_one_;
};

// The gradient of a parameter, which may be absent. Each of its rows is the sum of an equal run of tasks'.
class TaskSums {
 public:
  TaskSums(const Tensor& output, const Tasks& tasks, Launch& launch)
      : output_(output),
        rows_(output ? output.rows() : 0),
        width_(output ? output.width() : 0),
        tasks_(tasks.count()),
        partials_(launch.take<float>(tasks_ * width_)) {}

  // Null for an absent output.
  float* cleared(const Task& task, const Tile& columns) const {
    if (!output_) return nullptr;
    float* partial = partials_ + task.index * width_ + columns.column;
    std::fill_n(partial, columns.count, 0.f);
    return partial;
  }

  void finish() const {
    for (int64_t row = 0; row < rows_; ++row) {
      for_each_tile(row, width_, [&](const Tile& tile) {
        TileBuffer total;
        std::fill_n(total.values, tile.count, 0.f);
        for (int64_t run = tasks_ / rows_, task = row * run; task < (row + 1) * run; ++task) {
          add_to(total.values, partials_ + task * width_ + tile.column, tile.count);
        }
        write(output_, tile, total.values);
      });
    }
  }

 private:
  StridedRows output_;
  int64_t rows_, width_, tasks_;
  float* partials_;
};

}  // namespace

void scale_add(const ScaleAddArgs& args, Launch& launch) {
  const Tasks tasks(args, launch);
  if (launch.sizing()) return;

  const StridedRows xs(args.x), shifts(args.shift), residuals(args.residual), ys(args.y);
  tasks.run(launch, [&](const Task& task, const Tile& columns, const float* factors) {
    TileBuffer buffers[2];
    const float* shift = shifts ? read(shifts, columns, buffers[0].values) : nullptr;
    for (Tile tile{task.first_row, columns.column, columns.count}; tile.row < task.end_row; ++tile.row) {
      const float* addend = residuals ? read(residuals, tile, buffers[0].values) : shift;  // no op has both
      const float* x = read(xs, tile, buffers[1].values);
      float* y = destination(ys, tile, buffers[1].values);
      for_each_step(tile.count, [=](auto s) {
        const Vec scaled = s.load(x) * s.load(factors);
        s.store(y, addend ? scaled + s.load(addend) : scaled);
      });
      write(ys, tile, y);
    }
  });
}

void scale_add_backward(const ScaleAddBackwardArgs& args, Launch& launch) {
  const Tasks tasks(args, launch);
  const TaskSums grad_scales(args.grad_scale, tasks, launch), grad_shifts(args.grad_shift, tasks, launch);
  if (launch.sizing()) return;

  const StridedRows xs(args.x), grad_ys(args.grad_y), grad_xs(args.grad_x), grad_residuals(args.grad_residual);
  tasks.run(launch, [&](const Task& task, const Tile& columns, const float* factors) {
    TileBuffer buffers[2];
    float *grad_scale = grad_scales.cleared(task, columns), *grad_shift = grad_shifts.cleared(task, columns);
    for (Tile tile{task.first_row, columns.column, columns.count}; tile.row < task.end_row; ++tile.row) {
      const float* grad_y = read(grad_ys, tile, buffers[0].values);
      const float *x = grad_scale ? read(xs, tile, buffers[1].values) : nullptr, path = task.path;
      write(grad_residuals, tile, grad_y);
      float* grad_x = destination(grad_xs, tile, buffers[0].values);
      for_each_step(tile.count, [=](auto s) {
        const Vec grad = s.load(grad_y);
        if (grad_scale) s.store(grad_scale, s.load(grad_scale) + grad * path * s.load(x));
        if (grad_shift) s.store(grad_shift, s.load(grad_shift) + grad);
        s.store(grad_x, grad * s.load(factors));
      });
      write(grad_xs, tile, grad_x);
    }
  });
  grad_scales.finish(), grad_shifts.finish();
}

}  // namespace lightop::elementwise::LIGHTOP_ISA
