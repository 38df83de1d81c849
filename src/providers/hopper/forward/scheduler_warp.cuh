// The warp that runs the tile scheduler. It writes each item into the next free stage of item_ring, and an empty one
// at the end. After a long item it waits at item_nearly_loaded, so that the block claims no work that it cannot start.
#pragma once

#include "providers/hopper/forward/block.cuh"

namespace harken::tensor_core::hopper {

template <typename Config, typename AnyLaunch, typename Memory, typename Worker, typename Complete, typename Then>
class SchedulerWarp {
 public:
  HARKEN_DEVICE SchedulerWarp(const AnyLaunch& params, Memory& shared, Worker worker, Complete complete, Then then)
      : params_(params), shared_(shared), worker_(worker), complete_(complete), then_(then) {}

  HARKEN_DEVICE void run() {
    if (Config::kAnyBatch && params_.even_batch.items > 0) {
      write_even_batch();
    } else {
      typename Config::Scheduler scheduler(params_.problem, params_.group, *params_.control, shared_.scheduler,
                                           worker_);
      scheduler.start();
      write_assignments(scheduler);
    }
    write_end();
  }

  // For a kernel that has another scheduler besides.
  HARKEN_DEVICE void run(auto& scheduler) {
    write_assignments(scheduler);
    write_end();
  }

  HARKEN_DEVICE void run(const JobQueue& jobs) {
    for (int32_t tiles; shared_.item_ring.wait_empty(at_), (tiles = item().draw(params_, jobs)) > 0;) publish(tiles);
    write_end();
  }

 private:
  // Short items come too fast to wait for a draw between them, so the next is drawn first.
  static constexpr int kMostShortKeys = kLeadTiles * Config::kKeys;

  // Short items are dealt out in turn, each round starting one block further, so that no block gets only full tiles.
  HARKEN_DEVICE void write_even_batch() {
    const EvenBatch& even = params_.even_batch;
    const bool is_short = params_.problem.k.rows <= kMostShortKeys;
    uint32_t& counter = params_.control->items_drawn[kPrefillQueue];
    Ticket<Worker> ticket(Worker::index(), Worker::count());
    uint32_t number = Worker::index();
#pragma unroll 1
    for (uint32_t round = 1; number < even.items; ++round) {
      shared_.item_ring.wait_empty(at_);
      publish(item().write_of_even_batch(params_, number));
      if (!is_short) ticket.draw(counter);
      number = is_short ? round * Worker::count() + (Worker::index() + round) % Worker::count()
                        : ticket.number(Worker::count(), worker_);
    }
    if (!is_short) ticket.leave(counter, number, even.items);
  }

  HARKEN_DEVICE void write_assignments(auto& scheduler) {
    for (Assignment assignment; (assignment = scheduler.assignment()).plan >= 0;) {
      const SequencePlan& plan = scheduler.plan(assignment);
      const auto is_short = [&] { return uniform(plan.sequence.k_len) <= kMostShortKeys; };
      if (is_short()) scheduler.draw();
#pragma unroll 1
      for (int32_t written = 0; write_chunk(plan, assignment, written);) ++written;
      if (!is_short()) scheduler.draw();
    }
  }

  HARKEN_DEVICE void write_end() {
    shared_.item_ring.wait_empty(at_);
    if (lane_index() == 0) item().tiles = {};
    shared_.item_ring.full[at_.stage()].arrive();
  }

  // Says whether the assignment has another.
  HARKEN_DEVICE bool write_chunk(const SequencePlan& plan, const Assignment& assignment, int32_t chunks_before) {
    shared_.item_ring.wait_empty(at_);
    const auto written = item().write_chunk(params_, plan, assignment, chunks_before);
    if (written.tiles > 0) publish(written.tiles);
    return written.another_follows;
  }

  HARKEN_DEVICE void publish(int32_t tiles) {
    if (!complete_(item())) return;
    if (Config::kHasRanges) tiles = uniform(item().tiles.size());  // It may have cut them.
    shared_.item_ring.full[at_.stage()].arrive();
    then_(item());
    at_.advance();
    if (tiles > kLeadTiles) shared_.item_nearly_loaded.wait(long_items_++ % 2);
  }

  HARKEN_DEVICE typename Config::Item& item() const { return shared_.items[at_.stage()]; }

  const AnyLaunch& params_;
  Memory& shared_;
  Worker worker_;
  Complete complete_;
  Then then_;
  Cursor<Config::kItemStages> at_;
  uint32_t long_items_ = 0;
};

// `complete` may add to an item, and says whether it is one after all. `then` runs once the others have it. A
// `scheduler` takes the place of the Config's.
template <typename Config, typename AnyLaunch, typename Memory, typename Worker, typename Complete, typename Then>
HARKEN_DEVICE void run_scheduler(const AnyLaunch& launch, Memory& shared, Worker worker, Complete complete, Then then,
                                 auto&... scheduler) {
  SchedulerWarp<Config, AnyLaunch, Memory, Worker, Complete, Then>(launch, shared, worker, complete, then)
      .run(scheduler...);
}

}  // namespace harken::tensor_core::hopper
