// Memory would be idle for the first microseconds of a decode, until the work is shared out. So a warp or two of each
// block at once ask L2 for some of the first keys and values of every sequence. It gains nothing in mixed batches, nor
// does prefetching for an item that has been scheduled.
#pragma once

#include "providers/hopper/async.cuh"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper {

// Nothing here is checked beyond its bounds, as it cannot reach a result.
HARKEN_DEVICE void read_ahead(const Problem& problem, const ReadAhead& ahead, uint32_t reader) {
  const uint32_t lane = 32 * reader + lane_index(), number = lane * gridDim.x + blockIdx.x;
  const uint32_t sequence = ahead.sequences.remainder(number), piece = ahead.sequences.quotient(number);
  const uint32_t column = ahead.page_pieces.quotient(piece);
  const uint32_t skipped = ahead.page_pieces.remainder(piece) * ReadAhead::kPieceBytes;
  if (lane < ahead.lanes && column < ahead.columns) {
    const uint32_t page = problem.paged() ? problem.k_table.read(sequence, column).low : sequence;
    const uint32_t start = ahead.has_starts ? ahead.lengths.read(sequence).low : 0;
    const auto length = static_cast<int32_t>(ahead.lengths.read(sequence + ahead.has_starts).low - start);
    const int64_t bytes_in_use = int64_t{length} * ahead.key_bytes;
    const bool in_use = !ahead.lengths.given || int64_t{column} * ahead.page_bytes[0] + skipped < bytes_in_use;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const Rows& pool = operand == 0 ? problem.k : problem.v;
      if (in_use && page < static_cast<uint32_t>(pool.pages) && skipped < ahead.page_bytes[operand]) {
        prefetch_bytes(static_cast<const uint16_t*>(pool.data) + pool.offset(page, 0, 0) + skipped / sizeof(uint16_t),
                       smaller(ahead.page_bytes[operand] - skipped, ReadAhead::kPieceBytes));
      }
    }
  }
  __syncwarp();
}

}  // namespace harken::tensor_core::hopper
