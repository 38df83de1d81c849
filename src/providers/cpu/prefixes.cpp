#include "providers/cpu/prefixes.hpp"

#include <algorithm>
#include <bit>
#include <compare>
#include <span>

namespace harken::cpu {
namespace {

// A sequence, as the search goes along its keys.
struct Candidate {
  Member member;
  Range shareable;
  int32_t done = 0;      // The end of its stretches so far.
  int32_t rounds = 0;    // That those take.
  int32_t stretch = -1;  // The last of them.
};

struct Found {
  std::vector<Candidate*> candidates;
  Range keys;
  int32_t round;
};

using Group = std::span<Candidate* const>;

// The whole tiles that all its queries see, with no value from attn_mask. Any other might hold a NaN that only another
// sequence may meet. A sequence of many rows would gain nothing.
Range shareable_keys(const Problem& problem, const Sequence& sequence) {
  if (sequence.q_len == 0 || int64_t{sequence.q_len} * problem.group_size() > kFewRows) return {};
  Range keys{0, problem.attn_mask.given() ? AttnMaskRow::keys_of(problem, sequence).begin : sequence.k_len};
  for (int32_t query = 0; query < sequence.q_len; ++query) {
    keys = intersection(keys, visible_keys(problem, sequence, query));
  }
  if (keys.empty() || keys.size() < kTileKeys) return {};
  return {divide_up(keys.begin, kTileKeys) * kTileKeys, keys.end / kTileKeys * kTileKeys};
}

// Of the tile at `key`.
std::strong_ordering compare_pages(const Problem& problem, const Sequence& a, const Sequence& b, int32_t key) {
  const Range columns = columns_holding(problem, {key, key + kTileKeys});
  const auto compare = [&](const Indices& table, const Rows& pool) {
    for (int32_t column = columns.begin; column < columns.end; ++column) {
      const auto order = resolve_page(table, pool, a.index, column) <=> resolve_page(table, pool, b.index, column);
      if (std::is_neq(order)) return order;
    }
    return std::strong_ordering::equal;
  };
  const auto order = compare(problem.k_table, problem.k);
  return std::is_neq(order) || problem.v_table == problem.k_table ? order : compare(problem.v_table, problem.v);
}

// Equal if they can share the tile at `key`. A block of rows has one scale, which descales are part of.
std::strong_ordering compare_tiles(const Problem& problem, const Sequence& a, const Sequence& b, int32_t key) {
  auto order = compare_pages(problem, a, b, key);
  for (int32_t head = 0; std::is_eq(order) && problem.fp8 != HARKEN_ABSENT && head < problem.k.heads; ++head) {
    order = std::bit_cast<uint32_t>(problem.shared_score_scale(a.index, head)) <=>
            std::bit_cast<uint32_t>(problem.shared_score_scale(b.index, head));
  }
  return order;
}

// Goes along the keys, and groups the sequences anew wherever one of them begins, ends or leaves its group.
class Search {
 public:
  Search(const Problem& problem, std::span<Candidate> candidates) : problem_(problem) {
    for (Candidate& candidate : candidates) {
      if (!candidate.shareable.empty()) waiting_.push_back(&candidate);
    }
    std::ranges::stable_sort(waiting_, std::greater{}, [](const Candidate* x) { return x->shareable.begin; });
  }

  std::vector<Found> run() && {
    for (int32_t key = 0; !present_.empty() || !waiting_.empty();) {
      const std::vector<Group> groups = groups_at(key);
      const int32_t next_to_begin = waiting_.empty() ? INT32_MAX : waiting_.back()->shareable.begin;
      int32_t end = groups.empty() ? next_to_begin : key + kTileKeys;
      while (end < next_to_begin && std::ranges::all_of(groups, [&](Group group) { return holds(group, end); })) {
        end += kTileKeys;
      }
      for (const Group group : groups) share(group, {key, end});
      key = end;
      // One that is alone can only be joined by one whose window has not begun.
      std::erase_if(present_,
                    [&](Candidate* x) { return x->shareable.end <= key || (waiting_.empty() && x->done < key); });
    }
    return std::move(found_);
  }

 private:
  // Those of two sequences or more.
  std::vector<Group> groups_at(int32_t key) {
    for (; !waiting_.empty() && waiting_.back()->shareable.begin <= key; waiting_.pop_back()) {
      present_.push_back(waiting_.back());
    }
    const auto is_before = [&](const Candidate* a, const Candidate* b) {
      return std::is_lt(compare_tiles(problem_, a->member.sequence, b->member.sequence, key));
    };
    std::ranges::stable_sort(present_, is_before);
    std::vector<Group> groups;
    for (auto first = present_.begin(), end = first; first != present_.end(); first = end) {
      end = std::find_if(first + 1, present_.end(), [&](const Candidate* other) { return is_before(*first, other); });
      if (end - first > 1) groups.emplace_back(first, end);
    }
    return groups;
  }

  bool holds(Group group, int32_t key) const {
    const auto agrees = [&](const Candidate* x) {
      return std::is_eq(compare_pages(problem_, group[0]->member.sequence, x->member.sequence, key));
    };
    return std::ranges::all_of(group, [&](const Candidate* x) { return key < x->shareable.end; }) &&
           std::ranges::all_of(group.subspan(1), agrees);
  }

  void share(Group group, Range keys) {
    const int32_t last = group[0]->stretch;
    if (last >= 0 && found_[last].keys.end == keys.begin && found_[last].candidates.size() == group.size() &&
        std::ranges::all_of(group, [&](const Candidate* x) { return x->stretch == last; })) {
      found_[last].keys.end = keys.end;
      for (Candidate* candidate : group) candidate->done = keys.end;
      return;
    }
    for (Candidate* const& candidate : group) {
      if (candidate->done < keys.begin) add({&candidate, 1}, {candidate->done, keys.begin});
    }
    add(group, keys);
  }

  void add(Group group, Range keys) {
    const int32_t round = std::ranges::max(group, {}, &Candidate::rounds)->rounds;
    for (Candidate* candidate : group) {
      candidate->done = keys.end;
      candidate->rounds = round + 1;
      candidate->stretch = static_cast<int32_t>(found_.size());
    }
    found_.push_back({{group.begin(), group.end()}, keys, round});
  }

  const Problem& problem_;
  std::vector<Candidate*> waiting_;  // The next to begin is last.
  std::vector<Candidate*> present_;
  std::vector<Found> found_;
};

}  // namespace

SharedPrefixes::SharedPrefixes(const Problem& problem) {
  if (!problem.share_prefixes || problem.indexed()) return;
  std::vector<Candidate> candidates;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const Range shareable = shareable_keys(problem, sequence);
    const int32_t first_key = shareable.empty() ? 0 : keys_seen_by(problem, sequence, {0, sequence.q_len}).begin;
    if (sequence.q_len > 0) candidates.push_back({{sequence, first_key}, shareable, first_key});
  }
  std::vector<Found> found = Search(problem, candidates).run();
  if (found.empty()) return;

  const auto floats_of = [&](const Candidate& candidate) {
    return candidate.rounds > 0 ? state_floats(problem) * candidate.member.sequence.q_len * problem.q.heads : 0;
  };
  size_t floats = 0, members = candidates.size();
  for (const Candidate& candidate : candidates) floats += floats_of(candidate);
  for (const Found& stretch : found) members += stretch.candidates.size();
  states_ = std::make_unique_for_overwrite<float[]>(floats);
  members_.reserve(members);  // Stretches point into it.

  const int32_t last_round = std::ranges::max(candidates, {}, &Candidate::rounds).rounds;
  float* states = states_.get();
  for (Candidate& candidate : candidates) {
    candidate.member.states = states;
    states += floats_of(candidate);
    found.push_back({{&candidate}, {candidate.done, candidate.member.sequence.k_len}, last_round});
  }
  rounds_.resize(last_round + 1);
  for (const Found& each : found) {
    Stretch stretch{members_.data() + members_.size(), static_cast<int32_t>(each.candidates.size()), each.keys};
    stretch.is_last = each.round == last_round;
    for (const Candidate* candidate : each.candidates) {
      members_.push_back(candidate->member);
      stretch.resumes |= candidate->member.first_key < each.keys.begin;
    }
    rounds_[each.round].push_back(stretch);
  }
}

Problem without_masks(Problem problem) {
  problem.key_ranges = {};
  problem.attn_mask = {};
  return problem;
}

}  // namespace harken::cpu
