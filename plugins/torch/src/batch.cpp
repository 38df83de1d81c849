#include "batch.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include "refusals.hpp"

namespace harken::torch_plugin {
namespace {

using at::Tensor;

Tensor begins(const Tensor& starts) { return starts.slice(0, 0, -1); }
Tensor ends(const Tensor& starts) { return starts.slice(0, 1); }

}  // namespace

Batch::Batch(const Tensors& tensors, int32_t limit_q, int32_t limit_k)
    : slopes(tensors.slopes()), tensors_(tensors), problem_(tensors.problem()) {
  most_queries = larger(smaller(problem_.q.rows, limit_q), 2);
  most_keys = larger(smaller(static_cast<int32_t>(problem_.capacity()), limit_k), most_queries);
  if (problem_.packed()) {
    read_packed(limit_q, limit_k);
  } else {
    read_dense();
  }
}

void Batch::read_dense() {
  const int64_t count = problem_.sequences, queries = problem_.q.rows, keys = problem_.k.rows;
  const int64_t skipped = larger<int64_t>(keys - queries - problem_.window.left, 0);
  const auto options = tensors_.options(at::kLong);
  starts_q = at::arange(0, (count + 1) * queries, queries, options);
  starts_k = at::arange(skipped, count * keys, keys, options);
  lengths_k = at::full({count}, keys - skipped, options);
  skipped_k = at::full({count}, skipped, options);
}

// What is bad is as in core/sequence.hpp, except that a decreasing cu_seqlens_q spoils the whole call.
void Batch::read_packed(int32_t limit_q, int32_t limit_k) {
  const Tensor given = tensors_.integers(problem_.cu_seqlens_q, problem_.sequences + 1, 1).flatten();
  const Tensor decreases = ends(given).lt(begins(given)).any();
  starts_q = given.clamp(0, problem_.q.rows).masked_fill_(decreases, 0);
  const Tensor moved = starts_q.ne(given), lengths_q = starts_q.diff();

  Tensor bad = read_keys() | begins(moved) | ends(moved);
  if (limit_q < INT32_MAX) bad |= lengths_q.gt(limit_q) | lengths_k.gt(limit_k);
  skipped_k = (lengths_k - lengths_q - problem_.window.left).clamp_min_(0);
  if (problem_.paged()) bad |= read_table() & lengths_q.gt(0);
  skipped_k.masked_fill_(bad, 0);
  if (!problem_.paged()) {
    starts_k = (starts_k + skipped_k).masked_fill_(bad, 0);
    lengths_k = lengths_k - skipped_k;
  }
  lengths_k = lengths_k.masked_fill(bad, 0);

  const Tensor rows = at::arange(problem_.q.rows, starts_q.options());
  const Tensor inside = rows.ge(starts_q[0]) & rows.lt(starts_q[-1]);
  spoilt_rows_ = (bad.index_select(0, sequence_of(rows)) & inside) | decreases;
  blank_rows_ = spoilt_rows_ | ~inside;
}

// Sets starts_k and lengths_k as they were given, and returns where they are bad.
Tensor Batch::read_keys() {
  const int64_t count = problem_.sequences, capacity = problem_.capacity();
  if (problem_.seqused_k.given) lengths_k = tensors_.integers(problem_.seqused_k, count, 1).flatten();
  if (problem_.paged()) {
    starts_k = at::full({count}, 0, starts_q.options());
    if (problem_.seqused_k.given) return lengths_k.lt(0) | lengths_k.gt(capacity);
  }
  const Tensor given = tensors_.integers(problem_.cu_seqlens_k, count + 1, 1).flatten(), room = given.diff();
  Tensor bad =
      begins(given).lt(0) | ends(given).lt(begins(given)) | (problem_.paged() ? room : ends(given)).gt(capacity);
  if (!problem_.paged()) starts_k = begins(given);
  if (problem_.seqused_k.given) return bad | lengths_k.lt(0) | lengths_k.gt(room);
  lengths_k = room;
  return bad;
}

// Returns where a page of keys in use is not in the pool.
Tensor Batch::read_table() {
  const int64_t page_size = problem_.k.rows;
  const Tensor given = tensors_.integers(problem_.k_table, problem_.sequences, problem_.table_width);
  table_ = given.clamp(0, problem_.k.pages - 1);
  const Tensor first_keys = at::arange(problem_.table_width, given.options()) * page_size;
  const Tensor in_use = first_keys.lt(lengths_k.unsqueeze(1)) & first_keys.gt(skipped_k.unsqueeze(1) - page_size);
  return (in_use & table_.ne(given)).any(1);
}

// Padding counts as the first sequence's or the last one's.
Tensor Batch::sequence_of(const Tensor& rows) const {
  return at::bucketize(rows, starts_q.slice(0, 1, -1), /*out_int32=*/false, /*right=*/true);
}

void Batch::cut_long_sequences() {
  constexpr int32_t kTileRows = 128;
  const int32_t rows = problem_.q.rows;
  const int32_t longest = larger(divide_up(2 * (rows / problem_.sequences), kTileRows), 1) * kTileRows;
  // The kernel puts a piece's last query at its last key. That is right if it sees no later key, or if places do not
  // matter at all.
  const bool is_causal = problem_.window.right == 0;
  if (!is_causal && (has_window(problem_.window) || slopes)) return;
  if (!problem_.packed() || longest >= most_queries || problem_.sequences + rows / longest > kMostGridRows) return;

  const Tensor cuts = at::arange(longest, rows, longest, starts_q.options()).clamp(starts_q[0], starts_q[-1]);
  const Tensor pieces = std::get<0>(at::cat({starts_q, cuts}).sort());
  const Tensor sequence = sequence_of(begins(pieces));
  for (Tensor* each : {&starts_k, &lengths_k, &skipped_k, &table_}) {
    if (each->defined()) *each = each->index_select(0, sequence);
  }
  if (slopes) slopes = slopes->index_select(0, sequence);
  if (is_causal) lengths_k = (lengths_k - ends(starts_q).index_select(0, sequence) + ends(pieces)).clamp_min_(0);
  starts_q = pieces;
  most_queries = longest;
}

Tensor Batch::drop_blind_queries() {
  // Those that see a key are the last of their sequence.
  const Tensor seeing = starts_q.diff().minimum(lengths_k + problem_.window.right).masked_fill_(lengths_k.eq(0), 0);
  const Tensor rows = at::arange(problem_.q.rows, starts_q.options());
  blank_rows_ |= rows.lt((ends(starts_q) - seeing).index_select(0, sequence_of(rows)));
  starts_q = at::constant_pad_nd(seeing.cumsum(0), {1, 0});
  return blank_rows_.to(at::kByte).argsort(/*stable=*/true, 0, /*descending=*/false);
}

void Batch::store(const Tensor& out, const Tensor& lse) const {
  if (blank_rows_.defined()) {
    out.masked_fill_(blank_rows_.view({-1, 1, 1}), 0).masked_fill_(spoilt_rows_.view({-1, 1, 1}), NAN);
    if (problem_.lse.data != nullptr) lse.masked_fill_(blank_rows_, INFINITY);
  }
  tensors_.store(out, lse);
}

// Beside seqused_k, the kernel uses only the starts.
Tensor Batch::cu_seqlens_k() const { return at::constant_pad_nd(starts_k.to(at::kInt), {0, 1}); }

std::optional<Tensor> Batch::block_table() const {
  if (!table_.defined()) return std::nullopt;
  return table_.to(at::kInt, false, true, at::MemoryFormat::Contiguous);
}

}  // namespace harken::torch_plugin
