// A consumer's part in dq: the score gradients go through shared memory, where their transpose multiplies K. The
// product goes to an adder (adder.cuh), or straight to dq if the item is the last of a chain.
#pragma once

#include "providers/hopper/backward/block.cuh"

namespace harken::tensor_core::hopper {

// Stores a warpgroup's score gradients, for 64 keys from `first_key` on and as many queries as they cover.
template <typename Config, int kPairs>
HARKEN_DEVICE void share_score_gradients(BackwardShared<Config>& shared, Cursor<Config::kConsumers>& at, int first_key,
                                         const uint32_t (&dscores)[kPairs]) {
  const uint32_t lane = threadIdx.x % 32, row = first_key + threadIdx.x / 32 % 4 * 16 + lane % 16;
  shared.dscores_ring.wait_empty(at);
  const uint32_t tile = shared_address(shared.dscores[at.stage()]);
#pragma unroll
  for (int group = 0; group < kPairs / 4; ++group) {
    const uint32_t* own = dscores + 4 * group;
    store_matrices(tile + (row * kSlabRowBytes + ((lane / 16 ^ lane % 8) * 16 ^ group * 32)),
                   {own[0], own[1], own[2], own[3]});
  }
  shared.dscores_ring.full[at.stage()].arrive();
  at.advance();
  if constexpr (Config::kSharesKeys) at.advance();  // Each then keeps to its own buffer.
}

template <typename Config>
class DqProduct {
 public:
  HARKEN_DEVICE DqProduct(const Backward& backward, BackwardShared<Config>& shared, uint32_t consumer)
      : backward_(backward), shared_(shared), consumer_(consumer) {}

  HARKEN_DEVICE void begin_item(const BackwardItem& item) {
    first_row_ = uniform<uint32_t>(backward_.row_of(item.sequence, 0));
    chain_ = chain_of<Config>(backward_, item);
  }

  // Consumers that share keys both call this for every step. Others take the steps in turn.
  HARKEN_DEVICE void multiply(const BackwardItem& item, int32_t step) {
    shared_.dscores_ring.full[consumer_].wait(parity_);
    fence_async_proxy();  // Here once, rather than in every consumer that wrote.
#pragma unroll 1
    for (int piece = 0; piece < Config::kPiecesInTurn; ++piece) {
      const uint32_t slot = consumer_ * Config::kPiecesInTurn + piece;
      const uint32_t slab = Config::kSharesKeys ? consumer_ * Config::kDqSlabs : piece;
      const uint32_t a = descriptor(shared_address(shared_.dscores[consumer_]), 0);
      const uint32_t b =
          descriptor(shared_address(shared_.inputs.k) + slab * Config::kKeySlabBytes, Config::kKeySlabBytes);
      DqPiece dq;
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < Config::kKeys / 16; ++i) {
        wgmma<Element, Form::kTransposeByValues>(dq, {a + i * kSlabRowBytes, 0, 0, 0}, b + i * kSlabRowBytes, i > 0);
      }
      wgmma_commit();

      const uint32_t sums = shared_.sums_of(slot) + lanes_row() * kSumRowBytes + threadIdx.x % 4 * 8 +
                            sizeof(float) * (row_order(first_row_ + lanes_row(), 0) % kSlabColumns);
      shared_.sums_free[slot].wait(parity_);
      wgmma_wait<0>();
      pin(dq);
      if (piece == Config::kPiecesInTurn - 1) shared_.dscores_ring.empty[consumer_].arrive();
      if (Config::kListed || !chain_.is_last_in(step)) {
#pragma unroll
        for (int i = 0; i < Config::kDqColumns / 2; i += 2) store_shared_8(pair_address(sums, i), dq[i], dq[i + 1]);
        shared_.sums_full[slot].arrive();
      } else {
        if (!chain_.is_first_in(step)) add_earlier_sums(slot, sums, dq);
        shared_.sums_full[slot].arrive();
        store_dq(item, step, slab * kSlabColumns, dq);
      }
    }
    parity_ ^= 1;
  }

 private:
  using Element = typename Config::Element;
  using DqPiece = float[Config::kDqColumns / 2];
  static constexpr int kSumRowBytes = kSlabColumns * sizeof(float);

  // Of a lane's values i and i + 1 in a buffer of sums, from that of its first.
  static HARKEN_DEVICE uint32_t pair_address(uint32_t first, int i) {
    const int eighth = i / 4;
    return (first ^ eighth % 4 * 32) + eighth / 4 % 2 * 128 + eighth / 8 * Config::kSumSlabBytes +
           row_of(i) * 8 * kSumRowBytes;
  }

  HARKEN_DEVICE void add_earlier_sums(uint32_t slot, uint32_t sums, DqPiece& dq) {
    shared_.sums_loaded[slot].wait(parity_);
#pragma unroll
    for (int i = 0; i < Config::kDqColumns / 2; i += 2) {
      const float2 earlier = load_shared_8(pair_address(sums, i));
      dq[i] += earlier.x;
      dq[i + 1] += earlier.y;
    }
  }

  HARKEN_DEVICE void store_dq(const BackwardItem& item, int32_t step, int column, DqPiece& dq) const {
    const Rows& gradient = backward_.gradients.dq;
    const StepRows<Config::kRows> rows(backward_, item, step);
    const int own = thread_index() / 32 % 4 * 16 + lane_index() / 4;
    uint16_t* start =
        static_cast<uint16_t*>(gradient.data) +
        gradient.offset(item.sequence.q_page, int64_t{item.sequence.q_begin} + rows.first_query + own, rows.head);
#pragma unroll
    for (float& value : dq) value *= backward_.problem.scale;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      store_fragment_row<Element>(start + 8 * row * gradient.row_stride,
                                  own + 8 * row < rows.queries ? gradient.columns : 0, column, row, dq);
    }
  }

  const Backward& backward_;
  BackwardShared<Config>& shared_;
  const uint32_t consumer_;
  uint32_t parity_ = 0;  // Of this consumer's turns.
  uint32_t first_row_;   // Of the item's sequence.
  SharedSteps chain_;
};

}  // namespace harken::tensor_core::hopper
