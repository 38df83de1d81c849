// Hopper's asynchronous copies, and the barriers in shared memory that order them.
#pragma once

#include <cuda.h>

#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core::hopper {

// True in one lane. The compiler knows that, which a test of the lane's number would not tell it.
HARKEN_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred leader;\nelect.sync _|leader, 0xffffffff;\nselp.u32 %0, 1, 0, leader;\n}"
               : "=r"(elected));
  return elected != 0;
}

HARKEN_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Of the same place in the shared memory of one of the cluster's blocks.
HARKEN_DEVICE uint32_t address_in(uint32_t rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// For all the cluster's threads that have not exited.
HARKEN_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

class Barrier {
 public:
  // What a barrier that waits for cp.async copies must expect beside its writers: an arrival from each lane. PTX can
  // also add these as they come, but compute-sanitizer's synccheck takes that for an overflow.
  static constexpr uint32_t kCopyArrivals = 32;

  HARKEN_DEVICE void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // One arrival for the whole warp, after what all its lanes did before.
  HARKEN_DEVICE void arrive() {
    __syncwarp();
    if (is_elected()) arrive_alone();
  }

  // By one thread, for itself.
  HARKEN_DEVICE void arrive_alone() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Like `arrive`, on this barrier's twin, in another block of the cluster.
  HARKEN_DEVICE void arrive_in(uint32_t rank) {
    __syncwarp();
    if (is_elected())
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, address())) : "memory");
  }

  // Like `arrive`, and the phase also lasts until box copies have brought this many bytes.
  HARKEN_DEVICE void arrive_expecting(uint32_t bytes) {
    __syncwarp();
    if (is_elected()) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
  }

  // Before an arrival: the phase also lasts until the warp's cp.async copies have landed.
  HARKEN_DEVICE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // In place of that, in a phase that has none.
  HARKEN_DEVICE void skip_copies() {
    if (is_elected()) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "n"(kCopyArrivals) : "memory");
    }
  }

  HARKEN_DEVICE void arrive_after_copies() {
    await_copies();
    arrive();
  }

  // Until the phase of this parity has ended.
  HARKEN_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred ended;\n"
#ifdef HARKEN_BOUNDED_WAITS  // For work on the pipeline: a deadlock becomes an error.
        ".reg .u32 tries;\nmov.u32 tries, 0;\nretry:\nadd.u32 tries, tries, 1;\n"
        "setp.gt.u32 ended, tries, 4000000;\n.reg .u64 null;\nmov.u64 null, 0;\n@ended st.global.u32 [null], tries;\n"
#else
        "retry:\n"
#endif
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n@!ended bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  HARKEN_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A position in a ring of buffers. It keeps running from one work item to the next.
template <int kStages>
class Cursor {
 public:
  HARKEN_DEVICE uint32_t stage() const { return count_ % kStages; }
  HARKEN_DEVICE uint32_t parity() const { return count_ / kStages % 2; }
  HARKEN_DEVICE Cursor next() const {
    Cursor next;
    next.count_ = (kStages & (kStages - 1)) == 0 || count_ + 1 < 2 * kStages ? count_ + 1 : 0;
    return next;
  }
  HARKEN_DEVICE void advance() { *this = next(); }

 private:
  uint32_t count_ = 0;
};

// Guards a ring that some warps fill and others read: `full` keeps readers from a buffer until it is written, and
// `empty` keeps the writer from it until every reader has let go.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  // By one thread. A lane for each stage would be slower: the instruction takes only a uniform address.
  HARKEN_DEVICE void init(uint32_t reading_warps, uint32_t writers_arrivals = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers_arrivals);
      empty[stage].init(reading_warps);
    }
  }

  // Its warps may agree on a cursor that leaves the last stages unused. wait_empty returns at once in the first round.
  HARKEN_DEVICE void wait_empty(auto at) { empty[at.stage()].wait(at.parity() ^ 1); }
  HARKEN_DEVICE void wait_full(auto at) { full[at.stage()].wait(at.parity()); }
  HARKEN_DEVICE void release(auto at) { empty[at.stage()].arrive(); }
};

// Lets go of a stage, and moves on to the next.
HARKEN_DEVICE void release(auto& ring, auto& at) {
  ring.release(at);
  at.advance();
}

// Orders ordinary accesses to shared memory, cp.async among them, with those of box copies and wgmma.
HARKEN_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory.
HARKEN_DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Adds floats in shared memory to others in global memory. The two waits are for this thread's additions.
HARKEN_DEVICE void add_in_bulk(float* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

HARKEN_DEVICE void store_in_bulk(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

HARKEN_DEVICE void load_in_bulk(uint32_t to, const void* from, uint32_t bytes, const Barrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address())
               : "memory");
}

HARKEN_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

HARKEN_DEVICE void wait_for_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

HARKEN_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2.
HARKEN_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Likewise. The address and the count are multiples of 16.
HARKEN_DEVICE void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// For a load. `once` lets L2 drop what it brings before anything else.
HARKEN_DEVICE uint64_t l2_policy(bool once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

// `rows` rows from `first_row` on, followed by zeros. See encode_map for how. Some element must be in bounds: for a box
// with none the hardware reads the map's base, which lies before the tensor and may be unmapped.
class Box {
 public:
  HARKEN_DEVICE Box(const CUtensorMap& map, int32_t box_rows, int32_t page, int32_t first_row, int32_t rows,
                    int32_t head)
      : map_(map), head_(head), skipped_(box_rows - rows), end_row_(first_row + rows), page_(page) {}

  HARKEN_DEVICE void load(int32_t column, uint32_t to, const Barrier& full) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
        "l"(&map_), "r"(full.address()), "r"(column), "r"(head_), "r"(skipped_), "r"(end_row_), "r"(page_)
        : "memory");
  }

  HARKEN_DEVICE void load(int32_t column, uint32_t to, const Barrier& full, uint64_t policy) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
        "l"(&map_), "r"(full.address()), "r"(column), "r"(head_), "r"(skipped_), "r"(end_row_), "r"(page_), "l"(policy)
        : "memory");
  }

  // To the same place in both blocks of a pair. Each one's `full` counts the bytes.
  HARKEN_DEVICE void load_for_pair(int32_t column, uint32_t to, const Barrier& full, uint64_t policy) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8, %9;" ::"r"(to),
        "l"(&map_), "r"(full.address()), "r"(column), "r"(head_), "r"(skipped_), "r"(end_row_), "r"(page_),
        "h"(uint16_t{3}), "l"(policy)
        : "memory");
  }

 private:
  const CUtensorMap& map_;
  int32_t head_, skipped_, end_row_, page_;
};

}  // namespace harken::tensor_core::hopper
