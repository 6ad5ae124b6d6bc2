/* Layer norm of one row through the C ABI. docs/c.md says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "lightop.h"

static void check(lightop_status status) {
  if (status == LIGHTOP_OK) return;
  fprintf(stderr, "%s\n", lightop_last_error());
  exit(1);
}

int main(void) {
  float values[3] = {1, 2, 3}, result[3];
  const lightop_tensor x = {sizeof x, values, LIGHTOP_FLOAT32, 1, {3}, {1}};
  const lightop_attr eps = {.struct_size = sizeof eps, .name = "eps", .real = 1e-6};
  lightop_tensor y = {.struct_size = sizeof y};

  const lightop_tensor* inputs[] = {&x};
  lightop_tensor* outputs[] = {&y};
  const lightop_attr* attrs[] = {&eps};
  const lightop_call call = {sizeof call, "layernorm", inputs, 1, outputs, 1, attrs, 1};
  lightop_context context = {.struct_size = sizeof context, .device = LIGHTOP_CPU};

  check(lightop_infer(&call));
  check(lightop_workspace_size(&call, &context, &context.workspace_size));
  y.data = result;
  context.workspace = malloc(context.workspace_size);
  check(lightop_run(&call, &context));
  free(context.workspace);

  printf("%.4f %.4f %.4f\n", result[0], result[1], result[2]);
  return 0;
}
