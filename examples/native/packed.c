/* Causal attention over two packed sequences on the CPU: cc packed.c $(pkg-config --cflags --libs harken) */
#include <harken/harken.h>
#include <stdio.h>

enum { kTokens = 5, kHeadDim = 4 };

/* [tokens, 1 head, head size], contiguous. */
static harken_tensor rows(void* data) {
  const harken_tensor tensor = {.data = data,
                                .dtype = HARKEN_FLOAT32,
                                .device_type = HARKEN_CPU,
                                .rank = 3,
                                .shape = {kTokens, 1, kHeadDim},
                                .strides = {kHeadDim, kHeadDim, 1}};
  return tensor;
}

int main(void) {
  /* Equal scores make each output the mean of its sequence's values so far. */
  float q[kTokens][kHeadDim] = {{0}};
  float k[kTokens][kHeadDim] = {{0}};
  float v[kTokens][kHeadDim] = {{2}, {4}, {10}, {20}, {60}};
  float out[kTokens][kHeadDim];
  int32_t starts[] = {0, 2, kTokens};

  const harken_tensor offsets = {
      .data = starts, .dtype = HARKEN_INT32, .device_type = HARKEN_CPU, .rank = 1, .shape = {3}, .strides = {1}};
  const harken_forward_args args = {.size = sizeof(harken_forward_args),
                                    .q = rows(q),
                                    .k = rows(k),
                                    .v = rows(v),
                                    .out = rows(out),
                                    .cu_seqlens_q = offsets,
                                    .cu_seqlens_k = offsets};
  const harken_options options = {.size = sizeof(harken_options), .causal = 1};
  if (harken_forward(&args, &options, NULL) != HARKEN_OK) {
    (void)fprintf(stderr, "%s\n", harken_last_error());
    return 1;
  }
  for (int token = 0; token < kTokens; ++token) printf("%g%c", out[token][0], token + 1 < kTokens ? ' ' : '\n');
  return 0;
}
