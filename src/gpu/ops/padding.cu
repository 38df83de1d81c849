// Writes the results of the queries that seqused_q leaves out, for every GPU provider. They may be most of a batch, so
// they get a kernel of their own, in which a team of threads takes all heads of a token at a time.
#include <cmath>

#include "gpu/ops/row_kernel.cuh"
#include "gpu/provider.hpp"

namespace harken::gpu {
namespace {

template <typename P>
__global__ void zero_rows(const Problem problem) {
  const Rows &out = problem.out, &lse = problem.lse;
  for_head_rows(int64_t{out.pages} * out.rows, [&](int64_t token) {
    const auto page = static_cast<int32_t>(token / out.rows), row = static_cast<int32_t>(token % out.rows);
    if (!is_unused_query(problem, page, row)) return;
    for (int32_t head = 0; head < out.heads; ++head) {
      const PackedRow<P> to(out, {page, row, head});
      for_packs<P>(out.columns, [&](int32_t column) { to[column] = {}; });
      if (uint8_t* remainder = problem.out_remainder) {  // Unused, but an operator's results must repeat.
        remainder += out.contiguous_offset(page, row, head);
        for_packs<Pack<Float32, 1>>(out.columns, [&](int32_t column) { remainder[column] = 0; });
      }
      if (lse.data != nullptr && threadIdx.x % kTeamThreads == 0) {
        static_cast<float*>(lse.data)[lse.offset(page, row, head)] = -INFINITY;
      }
    }
  });
}

}  // namespace

void GpuProvider::zero_unused_queries(const Problem& problem, void* stream) {
  if (!problem.seqused_q.given) return;
  with_pack(problem.dtype, problem.out.is_wide(problem.dtype), [&](auto pack) {
    launch_teams(zero_rows<decltype(pack)>, problem.device, stream, int64_t{problem.out.pages} * problem.out.rows,
                 problem);
  });
}

}  // namespace harken::gpu
