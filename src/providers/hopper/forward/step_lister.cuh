// In a kernel with masks, the tile scheduler leaves its warp no registers for listing an item's steps. So the producer
// of Q writes the items, and the scheduler hands it one assignment at a time, through tasks.ring. An even batch has no
// tile scheduler, and its items are written as in any other kernel.
#pragma once

#include "providers/hopper/forward/q_producer.cuh"
#include "providers/hopper/forward/scheduler_warp.cuh"

namespace harken::tensor_core::hopper {

// The next task is drawn only once the last is released, so that the block claims no work that it cannot start.
template <typename Config>
HARKEN_DEVICE void schedule_tasks(const Params& params, Shared<Config>& shared) {
  typename Config::Scheduler scheduler(params.problem, params.group, *params.control, shared.scheduler);
  scheduler.start();
  Cursor<1> at;
  walk_assignments<Config>(scheduler, [&](const SequencePlan& plan, const Assignment& assignment) {
    shared.tasks.next.write(plan, assignment);
    shared.tasks.ring.full[0].arrive();
    at.advance();
    shared.tasks.ring.wait_empty(at);
  });
  shared.tasks.next.write_end();
  shared.tasks.ring.full[0].arrive();
}

template <typename Config>
HARKEN_DEVICE void list_steps_and_load_queries(const Params& params, Shared<Config>& shared) {
  QueryProducer<Config> queries(params, shared);
  Cursor<Config::kItemStages> at;
  Cursor<1> long_at, task_at;
#pragma unroll 1
  for (int32_t chunks_before = 0;;) {
    shared.tasks.ring.wait_full(task_at);
    shared.item_ring.wait_empty(at);
    auto& item = shared.items[at.stage()];
    if (uniform(shared.tasks.next.is_end())) {
      if (lane_index() == 0) item.tiles = {};
      return shared.item_ring.full[at.stage()].arrive();
    }
    const auto written = item.write_chunk(params, shared.tasks.next.plan, shared.tasks.next.assignment, chunks_before);
    const bool is_long = uniform(written.tiles > kLeadTilesOf<Config>), goes_on = uniform(written.another_follows);
    chunks_before = goes_on ? chunks_before + 1 : 0;
    if (!goes_on && !is_long) release(shared.tasks.ring, task_at);
    if (uniform(written.tiles == 0)) continue;
    shared.item_ring.full[at.stage()].arrive();
    queries.load(item);
    release(shared.item_ring, at);
    if (!is_long) continue;
    shared.item_nearly_loaded.wait(long_at.parity());
    long_at.advance();
    if (!goes_on) release(shared.tasks.ring, task_at);
  }
}

}  // namespace harken::tensor_core::hopper
