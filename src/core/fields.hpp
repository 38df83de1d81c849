// The table of a call's fields, under the names that they have in C and in Python.
//
// From it follow Call's members, the reading of C structs and Python dicts, the features that a call needs, the checks
// for overlap, the schemas of PyTorch's operators and what autograd saves. CONTRIBUTING.md shows how to add a row.
#pragma once

#include <cstdint>

#include "core/features.hpp"

namespace harken {

// What a call does. Each is a bit, so that a field can name several.
namespace op {
using Set = unsigned;
inline constexpr Set kForward = 1, kCache = 2, kBackward = 4, kScatter = 8, kMerge = 16;
inline constexpr Set kAppend = 32;  // A cache call that has new keys is this too.
inline constexpr Set kBothPasses = kForward | kBackward, kAttention = kForward | kCache | kBackward;
inline constexpr Set kFp8Operations = kForward | kCache | kScatter;
}  // namespace op

// What a field holds. Its default is absent, zero or false, for a window no bounds, and for a block (1, 1).
enum class FieldKind : uint8_t {
  kFloats,    // A tensor of any float type.
  kIntegers,  // A tensor of int32 or int64.
  kLengths,   // The same, of shape [B].
  kDescale,   // A tensor of float32, or in Python a number.
  kMask,      // A tensor of booleans, or of any float type.
  kBytes,     // A tensor of uint8.
  kFlag,
  kNumber,
  kOptionalNumber,
  kProbability,
  kHint,  // An integer that changes no result.
  kOptionalInteger,
  kWindow,
  kBlockSize,
  kInvariance,
  kProvider,
};

// clang-format off

// Every provider has these, or has them with the feature that they go with. A new option does not belong here.
//  name             kind              read by                      written by                      has a gradient
#define HARKEN_BASIC_FIELDS(X)                                                                             \
  X(q,               kFloats,          kAttention,                  0,                              true)  \
  X(k_cache,         kFloats,          kCache,                      kAppend,                        false) \
  X(v_cache,         kFloats,          kCache,                      kAppend,                        false) \
  X(k,               kFloats,          kAttention,                  0,                              true)  \
  X(v,               kFloats,          kAttention,                  0,                              true)  \
  X(key,             kFloats,          kScatter,                    0,                              false) \
  X(value,           kFloats,          kScatter,                    0,                              false) \
  X(key_cache,       kFloats,          0,                           kScatter,                       false) \
  X(value_cache,     kFloats,          0,                           kScatter,                       false) \
  X(slot_mapping,    kIntegers,        kScatter,                    0,                              false) \
  X(out_a,           kFloats,          kMerge,                      0,                              true)  \
  X(lse_a,           kFloats,          kMerge,                      0,                              true)  \
  X(out_b,           kFloats,          kMerge,                      0,                              true)  \
  X(lse_b,           kFloats,          kMerge,                      0,                              true)  \
  X(out_a_remainder, kBytes,           kMerge,                      0,                              false) \
  X(out_b_remainder, kBytes,           kMerge,                      0,                              false) \
  X(out,             kFloats,          kBackward,                   kForward | kCache | kMerge,     false) \
  X(dout,            kFloats,          kBackward,                   0,                              false) \
  X(dq,              kFloats,          0,                           kBackward,                      false) \
  X(dk,              kFloats,          0,                           kBackward,                      false) \
  X(dv,              kFloats,          0,                           kBackward,                      false) \
  X(dsink,           kFloats,          0,                           kBackward,                      false) \
  X(cu_seqlens_k,    kIntegers,        kBothPasses,                 0,                              false) \
  X(max_seqlen_q,    kHint,            kBothPasses,                 0,                              false) \
  X(max_seqlen_k,    kHint,            kBothPasses,                 0,                              false) \
  X(cache_seqlens,   kIntegers,        kCache,                      0,                              false) \
  X(cache_seqlen,    kOptionalInteger, kCache,                      0,                              false) \
  X(rotary_sin,      kFloats,          kCache,                      0,                              false) \
  X(rotary_interleaved, kFlag,         kCache,                      0,                              false) \
  X(dropout_seed,    kIntegers,        kAttention,                  0,                              false) \
  X(softmax_scale,   kOptionalNumber,  kAttention,                  0,                              false) \
  X(invariance,      kInvariance,      kAttention,                  0,                              false) \
  X(provider,        kProvider,        kAttention | kScatter | kMerge, 0,                           false)

// A call in which one of these is not at its default needs the feature that its row defines. Add rows at the end:
// operators take their newer arguments in this order, and saved programs rely on it.
//  name             kind          read by            written by                  has a gradient, feature
#define HARKEN_OPTIONAL_FIELDS(X)                                                                        \
  X(lse,             kFloats,      kBackward,         kForward | kCache | kMerge, false, kLse)           \
  X(out_remainder,   kBytes,       kBackward,         kForward | kMerge,          false, kRemainder)     \
  X(dlse,            kFloats,      kBackward,         0,                          false, kLseGradient)   \
  X(deterministic,   kFlag,        kBackward,         0,                          false, kDeterministic) \
  X(dropout_p,       kProbability, kAttention,        0,                          false, kDropout)       \
  X(s_dmask,         kFloats,      0,                 kForward,                   false, kDropoutMask)   \
  X(block_table,     kIntegers,    kForward | kCache, 0,                          false, kPaged)         \
  X(v_block_table,   kIntegers,    kForward | kCache, 0,                          false, kValueTable)    \
  X(cu_seqlens_q,    kIntegers,    kBothPasses,       0,                          false, kPacked)        \
  X(seqused_k,       kLengths,     kBothPasses,       0,                          false, kSequsedK)      \
  X(cache_batch_idx, kIntegers,    kCache,            0,                          false, kCacheBatchIdx) \
  X(cache_leftpad,   kIntegers,    kCache,            0,                          false, kCacheLeftpad)  \
  X(rotary_cos,      kFloats,      kCache,            0,                          false, kRotary)        \
  X(causal,          kFlag,        kAttention,        0,                          false, kCausal)        \
  X(window_size,     kWindow,      kAttention,        0,                          false, kWindow)        \
  X(softcap,         kNumber,      kAttention,        0,                          false, kSoftcap)       \
  X(alibi_slopes,    kFloats,      kAttention,        0,                          false, kAlibi)         \
  X(learnable_sink,  kFloats,      kAttention,        0,                          true,  kSink)          \
  X(seqused_q,       kLengths,     kBothPasses,       0,                          false, kSequsedQ)      \
  X(q_descale,       kDescale,     kForward | kCache, 0,                          false, kQDescale)      \
  X(k_descale,       kDescale,     kFp8Operations,    0,                          false, kKDescale)      \
  X(v_descale,       kDescale,     kFp8Operations,    0,                          false, kVDescale)      \
  X(qv,              kFloats,      kAttention,        0,                          false, kQv)            \
  X(key_indices,     kIntegers,    kAttention,        0,                          false, kKeyIndices)    \
  X(key_ranges,      kIntegers,    kAttention,        0,                          false, kKeyRanges)     \
  X(attn_mask,       kMask,        kAttention,        0,                          true,  kAttnMask)      \
  X(dattn_mask,      kFloats,      0,                 kBackward,                  false, kMaskGradient)  \
  X(index_block_size, kBlockSize,  kAttention,        0,                          false, kIndexBlocks)   \
  X(share_prefixes,  kFlag,        kAttention,        0,                          false, kSharePrefixes)

// The features that no single field stands for, and the words for a provider that lacks one.
#define HARKEN_OTHER_FEATURES(X)                                           \
  X(kBackward,        "it has no backward pass, so it gives no gradient")  \
  X(kCache,           "it has no operations on caches, and no merge")      \
  X(kFloat16,         "q has dtype float16, which it does not take")       \
  X(kBFloat16,        "q has dtype bfloat16, which it does not take")      \
  X(kFloat32,         "q has dtype float32, which it does not take")       \
  X(kFp8Keys,         "it takes no FP8 keys and values")                   \
  X(kFp8Queries,      "it takes no FP8 queries")                           \
  X(kTokenInvariance, "it has no invariance=\"token\"")                    \
  X(kDenseSequsedK,   "it has no seqused_k on dense calls")                \
  X(kLargeHeads,      "it takes no head size over 256")

// clang-format on

#define HARKEN_FIELDS(X) HARKEN_BASIC_FIELDS(X) HARKEN_OPTIONAL_FIELDS(X)

#define HARKEN_OTHER(feature, words) feature,
#define HARKEN_OPTIONAL(name, kind, readers, writers, gradient, feature) feature,
enum class Feature : uint8_t { HARKEN_OTHER_FEATURES(HARKEN_OTHER) HARKEN_OPTIONAL_FIELDS(HARKEN_OPTIONAL) kCount };
#undef HARKEN_OTHER
#undef HARKEN_OPTIONAL

static_assert(static_cast<int>(Feature::kCount) <= Features::kMost, "Features needs a second word");

}  // namespace harken
