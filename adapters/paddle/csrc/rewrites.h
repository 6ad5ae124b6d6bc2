// What the passes do. pipeline.cpp says when.
#pragma once

#include "editor.h"

namespace lightop::passes {

void copy_what_loops_start_from(Editor& editor);
void copy_what_must_not_merge(Editor& editor);
void simplify(Editor& editor);
void swap_image_moves(Editor& editor);
void fuse_convolutions(Editor& editor);
void fuse_attention(Editor& editor);
void fuse_linear_layers(Editor& editor);
void swap_box_suppression(Editor& editor);
void swap_row_ops(Editor& editor);
void choose_layouts(Editor& editor);
void swap_cpu_elementwise_ops(Editor& editor);
void join_convolutions(Editor& editor);
void join_subgraphs(Editor& editor);
void call_onednn_on_plain_memory(Editor& editor);
void let_results_follow_precision(Editor& editor);

}  // namespace lightop::passes
