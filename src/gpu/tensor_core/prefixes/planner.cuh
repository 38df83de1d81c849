// The first launch of a call with share_prefixes. A block has a thread for each request, and writes the jobs of one
// chunk of each: block b those whose number is b modulo the blocks.
//
// Every block first works out, alike, which requests are taken: those whose first whole chunk ends in the same page as
// another's. It then groups them by the last page of its own chunk, which in an engine's cache stands for all before
// it, and compares each member's table with its leader's over the whole chunk. Only __syncthreads guards shared memory.
#pragma once

#include "gpu/runtime/platform.hpp"
#include "gpu/tensor_core/prefixes/plan.hpp"
#include "gpu/tensor_core/schedule/tile_scheduler.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

class Planner {
 public:
  static constexpr uint32_t kThreads = kMostPlannedRequests;
  static constexpr int kSlotBits = 11;
  static_assert(1U << kSlotBits == 2 * kThreads, "The hash table is at most half full.");

  struct Memory {
    uint32_t slots[1U << kSlotBits];
    uint32_t tags[kThreads];
    uint32_t warps_partials[kThreads / 32];
    uint32_t jobs;
    // The rest are of each request, for the block's chunk.
    Range keys[kThreads];
    uint32_t leaders[kThreads];
    uint32_t queries[kThreads];  // These two are of a leader's group.
    uint32_t first_jobs[kThreads];
    bool has_follower[kThreads], differs[kThreads], has_bad_page[kThreads];
  };

  HARKEN_DEVICE Planner(const PrefixPlan& plan, Memory& memory)
      : plan_(plan), problem_(plan.problem), memory_(memory) {}

  HARKEN_DEVICE void run(Control& control) {
    uint32_t page = 0;
    load_if(own_ < plan_.requests, plan_.probe.first + own_ * plan_.probe.stride, page);
    const bool has_fault = read_sequences();
    write_requests();
    // The usual kernel is waiting, so a batch that shares nothing must end here. A window may have left that page
    // behind.
    const bool is_windowed = problem_.window.left != Window::kUnbounded;
    const uint32_t probes_leader = find_leader(sequence_.k_len > PageProbe::kKey, page * kGoldenRatio);
    if (__syncthreads_or(is_windowed || probes_leader != own_)) take_requests(control, has_fault);
  }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  HARKEN_DEVICE void take_requests(Control& control, bool has_fault) {
    cut_request();
    const int32_t first_whole = cut_.of_tile(larger(span_.unmasked.begin, 1) - 1) + (span_.unmasked.begin > 0);
    const int32_t chunk = chunks_.begin + (blockIdx.x + gridDim.x - chunks_.begin % gridDim.x) % gridDim.x;
    const uint32_t tags[] = {tag_of(first_whole), tag_of(chunk)};

    // The rows of a bad sequence may be another's too, and only the usual kernel sorts that out.
    const uint32_t first_leader = find_leader(is_seen_whole(first_whole), tags[0]);
    if (first_leader != own_) memory_.has_follower[first_leader] = true;
    if (!__syncthreads_or(first_leader != own_) || __syncthreads_or(has_fault)) return;
    if (first_leader == own_ && !memory_.has_follower[own_]) chunks_ = {};
    find_room();
    write_requests();
    write_jobs(control, chunk, group_by(chunk, tags[1]));
  }

  // Says whether any of this thread's sequences is bad.
  HARKEN_DEVICE bool read_sequences() {
    bool has_fault = false;
#pragma unroll 1
    for (int64_t index = own_; index < problem_.sequences; index += kThreads) {
      const Sequence sequence = resolve_sequence(problem_, static_cast<int32_t>(index));
      has_fault |= sequence.fault != Fault::kNone;
      if (index < kThreads) sequence_ = sequence;
      if (index >= kThreads && blockIdx.x == 0) leave(sequence);
    }
    return has_fault;
  }

  HARKEN_DEVICE void cut_request() {
    if (sequence_.q_len == 0 || static_cast<uint32_t>(sequence_.q_len) > plan_.job_queries / 2) return;
    cut_ = chunks_of(problem_, sequence_, plan_.group.divisor(), plan_.tiling.keys, plan_.most_chunk_keys);
    span_ = span_of_rows(sequence_, problem_.window, plan_.group, 0, kSubtileRows, plan_.tiling.keys);
    const Range chunks = cut_.covering(span_.tiles);
    if (chunks.size() > 1 && chunks.size() <= static_cast<int32_t>(gridDim.x)) chunks_ = chunks;
  }

  // Whether every query of the request sees every key of the chunk.
  HARKEN_DEVICE bool is_seen_whole(int32_t chunk) const {
    return chunks_.contains(chunk) && span_.unmasked.begin <= cut_.first_tile(chunk) &&
           cut_.of_tile(span_.unmasked.end) > chunk;
  }

  // Those in use.
  HARKEN_DEVICE Range keys_of(int32_t chunk) const {
    if (!chunks_.contains(chunk)) return {};
    const Range tiles = cut_.cut(span_.tiles, chunk), in_use = sequence_.keys_in_use(problem_.window);
    return {larger(tiles.begin * plan_.tiling.keys, in_use.begin),
            static_cast<int32_t>(smaller<int64_t>(int64_t{tiles.end} * plan_.tiling.keys, in_use.end))};
  }

  // Equal for chunks that can be shared, and hardly ever for others.
  HARKEN_DEVICE uint32_t tag_of(int32_t chunk) const {
    if (!is_seen_whole(chunk)) return 0;
    const Range keys = keys_of(chunk);
    const uint32_t page = problem_.k_table.read(own_, plan_.page_size.quotient(keys.end - 1)).low;
    return (page * kGoldenRatio + keys.begin + keys.end) * kGoldenRatio;
  }

  // By all threads. Those with the same tag get the same one among them, and any without a tag gets itself.
  HARKEN_DEVICE uint32_t find_leader(bool has_tag, uint32_t tag) const {
    memory_.slots[own_] = memory_.slots[own_ + kThreads] = kFree;
    memory_.tags[own_] = tag;
    memory_.has_follower[own_] = false;
    __syncthreads();
    if (!has_tag) return own_;
    for (uint32_t slot = tag >> (32 - kSlotBits);; slot = (slot + 1) % (1U << kSlotBits)) {
      const uint32_t holder = atomicCAS(&memory_.slots[slot], kFree, own_);
      if (holder == kFree) return own_;
      if (memory_.tags[holder] == tag) return holder;
    }
  }

  HARKEN_DEVICE void find_room() {
    const uint32_t partials = chunks_.size() * sequence_.q_len, through_lane = sum_through_lane(partials);
    if (lane_index() == 31) memory_.warps_partials[own_ / 32] = through_lane;
    __syncthreads();
    const uint32_t end =
        through_lane +
        __reduce_add_sync(kAllLanes, lane_index() < own_ / 32 ? memory_.warps_partials[lane_index()] : 0);
    first_partial_ = end - partials;
    if (end > plan_.partial_capacity) chunks_ = {};
  }

  // To the usual kernel. A bad count of queries must stay bad.
  HARKEN_DEVICE void leave(const Sequence& sequence) const {
    plan_.other_queries[sequence.index] = sequence.fault == Fault::kSequsedQ ? -1 : sequence.q_len;
  }

  HARKEN_DEVICE void write_requests() const {
    if (blockIdx.x > 0 || own_ >= plan_.requests) return;
    leave(chunks_.empty() ? sequence_ : Sequence{.index = sequence_.index});
    plan_.planned[own_] = {sequence_, first_partial_, static_cast<uint32_t>(chunks_.size())};
  }

  // By all threads. Returns the request whose table also serves this one's chunk.
  HARKEN_DEVICE uint32_t group_by(int32_t chunk, uint32_t tag) const {
    const Range keys = memory_.keys[own_] = keys_of(chunk);
    memory_.queries[own_] = memory_.jobs = 0;
    memory_.differs[own_] = memory_.has_bad_page[own_] = false;
    const uint32_t leader = memory_.leaders[own_] = find_leader(is_seen_whole(chunk), tag);
    __syncthreads();
    const bool v_differs = problem_.features.has(Feature::kValueTable) || problem_.v.pages != problem_.k.pages;
#pragma unroll 1
    for (int is_v = 0; is_v <= v_differs; ++is_v)
      compare_tables(is_v ? problem_.v_table : problem_.k_table, is_v ? problem_.v : problem_.k);
    const bool agrees =
        keys.begin == memory_.keys[leader].begin && keys.end == memory_.keys[leader].end && has_descale_of(leader);
    __syncthreads();
    return agrees && !memory_.differs[own_] ? leader : own_;
  }

  // By all threads, several for each request.
  HARKEN_DEVICE void compare_tables(const Indices& table, const Rows& pool) const {
    constexpr int kInFlight = 8;
    const int shift = floor_log2(kThreads / plan_.requests);
    const uint32_t request = own_ >> shift, leader = memory_.leaders[request], step = 1U << shift;
    const Range keys = memory_.keys[request];
    if (keys.empty()) return;
    const uint32_t begin = plan_.page_size.quotient(keys.begin) + own_ % step;
    const uint32_t last = plan_.page_size.quotient(keys.end - 1);
    bool differs = false, is_bad = false;
    // An int64 table is read a word at a time, so that more reads are under way for the same registers.
#pragma unroll 1
    for (uint32_t word = 0; word <= table.wide; ++word) {
      const uint32_t* words = static_cast<const uint32_t*>(table.data) + word;
      const int64_t row_words = table.sequence_stride * (1 + table.wide),
                    column_words = table.column_stride * (1 + table.wide);
      const uint32_t *own = words + request * row_words, *leaders = words + leader * row_words;
#pragma unroll 1
      for (uint32_t first = begin; first <= last; first += kInFlight * step) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int64_t offset = smaller(first + i * step, last) * column_words;
          differs |= own[offset] != leaders[offset];
          is_bad |= own[offset] >= (word == 0 ? static_cast<uint32_t>(pool.pages) : 1);
        }
      }
    }
    if (differs) memory_.differs[request] = true;
    if (is_bad) memory_.has_bad_page[request] = true;
  }

  // The rows of an item share the factor on their scores.
  HARKEN_DEVICE bool has_descale_of(uint32_t leader) const {
    const Descale& descale = problem_.k_descale;
    bool same = true;
#pragma unroll 1
    for (int32_t head = 0; leader != own_ && descale.sequence_stride != 0 && head < problem_.k.heads; ++head)
      same &= __float_as_uint(descale.at(own_, head)) == __float_as_uint(descale.at(leader, head));
    return same;
  }

  // By all threads. A request's queries may fall into two of its group's jobs.
  HARKEN_DEVICE void write_jobs(Control& control, int32_t chunk, uint32_t leader) const {
    const uint32_t partial = first_partial_ + (chunk - chunks_.begin) * sequence_.q_len;
    if (memory_.has_bad_page[own_]) spoil(partial);
    const bool has_job = chunks_.contains(chunk) && !memory_.has_bad_page[own_];
    const uint32_t first_query = has_job ? atomicAdd(&memory_.queries[leader], sequence_.q_len) : 0;
    __syncthreads();
    const uint32_t queries = memory_.queries[own_], jobs = divide_up(queries, plan_.job_queries);
    const uint32_t own_class = job_class(memory_.keys[own_].size());
    uint32_t place = 0;
    if (jobs > 0) {
      place = own_class * plan_.queue.capacity + atomicAdd(&control.jobs[own_class], jobs);
      memory_.first_jobs[own_] = blockIdx.x * plan_.requests + atomicAdd(&memory_.jobs, jobs);
    }
    __syncthreads();
    if (!has_job) return;
#pragma unroll 1
    for (uint32_t i = 0; i < static_cast<uint32_t>(sequence_.q_len); ++i) {
      Job& job = plan_.queue.jobs[memory_.first_jobs[leader] + (first_query + i) / plan_.job_queries];
      job.queries[(first_query + i) % plan_.job_queries] = {sequence_.q_begin + i,
                                                            static_cast<uint32_t>(sequence_.q_page), partial + i};
    }
#pragma unroll 1
    for (uint32_t i = 0; i < jobs; ++i) {
      Sequence sequence = sequence_;
      sequence.q_len = smaller(queries - i * plan_.job_queries, plan_.job_queries);
      if (is_seen_whole(chunk)) sequence.k_len = memory_.keys[own_].end;
      Job& job = plan_.queue.jobs[memory_.first_jobs[own_] + i];
      job.sequence = sequence;
      job.span = {cut_.cut(span_.tiles, chunk), span_.unmasked};
      plan_.queue.order[place + i] = memory_.first_jobs[own_] + i;
    }
  }

  // A chunk with a bad page gets no job. NaN survives every combine, so all the request's rows end as NaN.
  HARKEN_DEVICE void spoil(uint32_t partial) const {
    const uint32_t heads = problem_.q.heads, columns = plan_.tiling.columns_v;
#pragma unroll 1
    for (uint32_t i = 0; i < plan_.halves * sequence_.q_len * heads; ++i) {
      char* row =
          plan_.partials_of(i % plan_.halves) + (partial * heads + i / plan_.halves) * partial_row_bytes(columns);
      *reinterpret_cast<RowState*>(row + sizeof(float) * columns) = {0, __builtin_nanf("")};
    }
  }

  static constexpr uint32_t kGoldenRatio = 0x9e3779b1;

  const PrefixPlan& plan_;
  const Problem& problem_;
  Memory& memory_;
  const uint32_t own_ = threadIdx.x;
  Sequence sequence_;
  Chunks cut_;
  Span span_ = {};
  Range chunks_;  // Empty unless the request is taken, or still may be.
  uint32_t first_partial_ = 0;
};

// With kOverlaps the usual kernel starts meanwhile, and waits for this one before it reads the lengths.
template <bool kOverlaps>
__global__ void __launch_bounds__(Planner::kThreads)
    plan_jobs(const __grid_constant__ PrefixPlan plan, Control* control) {
  if constexpr (kOverlaps) allow_next_kernel();
  __shared__ Planner::Memory memory;
  Planner(plan, memory).run(*control);
}

template <bool kOverlaps>
void launch_planner(const PrefixPlan& plan, const Resources& resources) {
  plan_jobs<kOverlaps><<<plan.most_chunks, Planner::kThreads, 0, static_cast<cudaStream_t>(resources.stream)>>>(
      plan, static_cast<Control*>(resources.control));
  gpu::check(cudaGetLastError(), "launching a kernel");
}

}  // namespace harken::tensor_core
