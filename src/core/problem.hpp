// One attention call as plain data, valid by construction: sequences of queries over sequences of keys.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/features.hpp"
#include "core/mask.hpp"
#include "harken/harken.h"

namespace harken {

inline constexpr int kMaxHeadDim = 256;      // Of any tensor, for a provider without Feature::kLargeHeads.
inline constexpr int kMaxKeyDim = 576;       // With it: of q and k,
inline constexpr int kMaxValueDim = 512;     // of v,
inline constexpr int kMaxGradientDim = 512;  // and of all three in a backward pass.
inline constexpr int kWideBytes = 16;        // The most that a GPU's thread moves at once.

struct Device {
  int32_t type = HARKEN_CPU;
  int32_t index = 0;

  bool operator==(const Device&) const = default;
};

// A tensor seen as [pages, rows, heads, columns]. A dense batch has a page per sequence, and a packed one is one page.
struct Rows {
  void* data = nullptr;
  int64_t page_stride = 0;  // Strides count elements.
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t column_stride = 0;
  int32_t pages = 0;
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t columns = 0;

  HARKEN_HOST_DEVICE bool empty() const { return pages == 0 || rows == 0; }
  HARKEN_HOST_DEVICE int64_t offset(int64_t page, int64_t row, int64_t head) const {
    return page * page_stride + row * row_stride + head * head_stride;
  }

  // Where a row starts in a contiguous tensor of this shape.
  HARKEN_HOST_DEVICE int64_t contiguous_offset(int64_t page, int64_t row, int64_t head) const {
    return ((page * rows + row) * heads + head) * columns;
  }

  // Whether rows are contiguous, and start and end at multiples of kWideBytes.
  bool is_wide(harken_dtype dtype) const {
    const auto step = [](int32_t extent, int64_t stride) { return extent > 1 ? stride : 0; };
    const int64_t steps = columns | step(pages, page_stride) | step(rows, row_stride) | step(heads, head_stride);
    return reinterpret_cast<uintptr_t>(data) % kWideBytes == 0 && column_stride == 1 &&
           steps % (kWideBytes / dtype_bytes(dtype)) == 0;
  }
};

// Lengths [B] or a table [B, width], of int32 or int64. They may live on the device.
struct Indices {
  const void* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t column_stride = 0;
  bool given = false;  // An empty table may have no data.
  bool wide = false;

  bool operator==(const Indices&) const = default;

  // Reading an entry is apart from using it, so that a kernel can have several reads under way.
  struct Entry {
    uint32_t low = 0;
    uint32_t high = 0;  // Zero unless wide.
  };

  HARKEN_HOST_DEVICE Entry read(uint32_t sequence, uint32_t column = 0) const {
    const int64_t offset = sequence * sequence_stride + column * column_stride;
    Entry entry;
    if (given && !wide) entry.low = static_cast<const uint32_t*>(data)[offset];
    if (given && wide) {
      const uint64_t both = static_cast<const uint64_t*>(data)[offset];
      entry = {static_cast<uint32_t>(both), static_cast<uint32_t>(both >> 32)};
    }
    return entry;
  }

  HARKEN_HOST_DEVICE int64_t value(Entry entry) const {
    return wide ? static_cast<int64_t>(uint64_t{entry.high} << 32 | entry.low) : static_cast<int32_t>(entry.low);
  }

  HARKEN_HOST_DEVICE int64_t at(uint32_t sequence, uint32_t column = 0) const { return value(read(sequence, column)); }
};

// A float for each sequence and query head. No data means not given.
struct HeadValues {
  const void* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  harken_dtype dtype = HARKEN_ABSENT;
};

// What an element of an FP8 tensor stands for, over its value: a number, or one for each sequence and KV head.
struct Descale {
  const float* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  float number = 1;  // Without data.

  HARKEN_HOST_DEVICE float at(int32_t sequence, int32_t kv_head) const {
    return data != nullptr ? data[sequence * sequence_stride + kv_head * head_stride] : number;
  }
};

// Lists of the keys that queries see, of int32 or int64. They may live on the device. key_list.hpp reads them.
struct KeyIndices {
  Rows lists;  // With q's pages and rows, a head for each of a query's lists, and a column for each entry.
  int32_t heads_of_a_list = 1;  // Query heads: all of them, a KV head's, or one.
  bool given = false;           // Empty lists may have no data.
  bool wide = false;

  HARKEN_HOST_DEVICE int32_t places() const { return lists.columns; }
};

// The first key that each query sees and the end of its keys, of int32 or int64. visibility.hpp reads it and the
// next.
struct KeyRanges {
  const void* data = nullptr;
  int64_t page_stride = 0;  // With q's pages and rows.
  int64_t row_stride = 0;
  int64_t side_stride = 0;
  bool given = false;
  bool wide = false;

  // As the caller wrote it. Side 0 is the start.
  HARKEN_HOST_DEVICE int64_t at(int64_t page, int64_t row, int side) const {
    const int64_t offset = page * page_stride + row * row_stride + side * side_stride;
    return wide ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }
};

struct AttnMask {
  Rows values;  // With q's pages, rows and heads, and a column for each key. An axis of size 1 has stride 0.
  harken_dtype dtype = HARKEN_ABSENT;
  bool ends_at_last_key = false;  // Else it starts at the first.

  HARKEN_HOST_DEVICE bool given() const { return dtype != HARKEN_ABSENT; }
  HARKEN_HOST_DEVICE bool is_bias() const { return given() && dtype != HARKEN_BOOL; }
};

struct IndexBlock {
  int32_t queries = 1;  // That a row of key_indices serves. It is 1 in a packed call.
  int32_t keys = 1;     // That an entry names. Those of a whole list fit in 31 bits.
};

// The lengths of a call on a KV cache, whose queries are dense.
struct Cache {
  bool given = false;
  Indices lengths;  // Before the call. Not given: all are `length`.
  int32_t length = 0;
  int32_t most_cached = 0;  // The greatest length that leaves room for the call, in the cache and the rotary tables.
  int32_t appended = 0;     // Keys that the call adds to each sequence.
  Indices rows;             // Each sequence's page of a contiguous cache. Not given: its own number.
  Indices left_pads;
};

struct Problem {
  Device device;
  harken_dtype dtype = HARKEN_ABSENT;  // Of out, and of those of q, k and v that are not FP8.
  int32_t sequences = 0;

  Rows q, k, v, out;
  Rows lse;  // float32, one column. No data means not wanted.

  Indices cu_seqlens_q;  // Not given: dense queries.
  Indices cu_seqlens_k;
  Indices seqused_k;
  Indices k_table, v_table;  // Both given or neither; the same where V has no table of its own.
  int32_t table_width = 0;
  Cache cache;
  int32_t max_seqlen_q = 0;  // The caller's word, which no result may depend on. Zero means none.
  int32_t max_seqlen_k = 0;

  float scale = 1;
  float softcap = 0;
  Window window;
  HeadValues alibi_slopes;
  HeadValues sinks;
  harken_invariance invariance = HARKEN_INVARIANCE_BATCH;

  // Null, or contiguous and of out's shape: see remainder.hpp. It may hold anything where lse is -inf.
  uint8_t* out_remainder = nullptr;

  Features features;  // Those that it needs.
  Indices seqused_q;

  harken_dtype fp8 = HARKEN_ABSENT;  // The type of k and v, if they are FP8.
  bool q_is_fp8 = false;             // Only beside k and v of its type, which is e4m3.
  bool share_prefixes = false;       // It changes no bit, so a provider may do nothing about it.
  Descale q_descale, k_descale, v_descale;

  Rows qv;  // Like q, of its type and with its descale, but with v's columns. No columns means not given.
  KeyIndices key_indices;

  KeyRanges key_ranges;
  AttnMask attn_mask;
  IndexBlock index_block;

  HARKEN_HOST_DEVICE harken_dtype q_dtype() const { return q_is_fp8 ? fp8 : dtype; }
  HARKEN_HOST_DEVICE harken_dtype kv_dtype() const { return fp8 != HARKEN_ABSENT ? fp8 : dtype; }
  // The factor on the product of the stored q and k.
  HARKEN_HOST_DEVICE float score_scale(int32_t sequence, int32_t kv_head) const {
    return scale * (q_descale.at(sequence, kv_head) * k_descale.at(sequence, kv_head));
  }
  // The same, but with qv only the part that both products share. Each then still needs k's or v's descale.
  HARKEN_HOST_DEVICE float shared_score_scale(int32_t sequence, int32_t kv_head) const {
    return has_qv() ? scale * q_descale.at(sequence, kv_head) : score_scale(sequence, kv_head);
  }

  HARKEN_HOST_DEVICE bool has_qv() const { return qv.columns > 0; }
  HARKEN_HOST_DEVICE bool indexed() const { return key_indices.given; }
  // Those that one list can name.
  HARKEN_HOST_DEVICE int32_t listed_keys() const { return key_indices.places() * index_block.keys; }
  HARKEN_HOST_DEVICE bool has_index_blocks() const { return index_block.queries > 1 || index_block.keys > 1; }
  HARKEN_HOST_DEVICE bool packed() const { return cu_seqlens_q.given; }
  // Whether sequences can differ in length, which only the device may know.
  HARKEN_HOST_DEVICE bool ragged() const { return packed() || cache.given || seqused_q.given || seqused_k.given; }
  HARKEN_HOST_DEVICE bool paged() const { return k_table.given; }
  // The most keys that a sequence can have.
  HARKEN_HOST_DEVICE uint32_t capacity() const {
    return paged() ? static_cast<uint32_t>(smaller<int64_t>(int64_t{table_width} * k.rows, INT32_MAX)) : k.rows;
  }
  HARKEN_HOST_DEVICE int32_t group_size() const { return q.heads / k.heads; }
};

}  // namespace harken
