/* harken's C interface: exact attention over dense, packed and paged tensors. See docs/c-api.md.
 *
 * Every function may be called from any thread. Structs that can grow start with their own size, and a zeroed field
 * always means the default, so a program built against this header keeps working with later releases. */
#ifndef HARKEN_HARKEN_H_
#define HARKEN_HARKEN_H_

#include <stddef.h>
#include <stdint.h>

#define HARKEN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum harken_status {
  HARKEN_OK = 0,
  HARKEN_INVALID_ARGUMENT = 1, /* The call is wrong. Nothing was written. */
  HARKEN_UNSUPPORTED = 2,      /* No provider, or not the named one, can run the call. Nothing was written. */
  HARKEN_RUNTIME_ERROR = 3,    /* The device or the system failed. */
  HARKEN_INTERRUPTED = 4       /* The context's should_stop ended the call. Its results are unspecified. */
} harken_status;

typedef enum harken_dtype {
  HARKEN_ABSENT = 0, /* An optional tensor that is not given. */
  HARKEN_FLOAT16 = 1,
  HARKEN_BFLOAT16 = 2,
  HARKEN_FLOAT32 = 3,
  HARKEN_INT32 = 4,
  HARKEN_INT64 = 5,
  HARKEN_UINT8 = 6,
  HARKEN_FLOAT8_E4M3 = 7, /* float8_e4m3fn: no infinities, and 448 at most. */
  HARKEN_FLOAT8_E5M2 = 8,
  HARKEN_BOOL = 9 /* One byte. Anything but 0 is true. */
} harken_dtype;

/* DLPack's device codes. A build has providers for the CPU and one other, and refuses the rest by name. */
typedef enum harken_device_type {
  HARKEN_CPU = 1,
  HARKEN_CUDA = 2, /* Also MetaX and Iluvatar. */
  HARKEN_ROCM = 10,
  HARKEN_EXTENSION_DEVICE = 12 /* Moore Threads. */
} harken_device_type;

typedef enum harken_invariance {
  HARKEN_INVARIANCE_BATCH = 0, /* A sequence's bits do not depend on the rest of the batch or on its storage. */
  HARKEN_INVARIANCE_TOKEN = 1, /* Nor on how its queries are cut into calls. */
  HARKEN_INVARIANCE_NONE = 2
} harken_invariance;

#define HARKEN_MAX_RANK 4

/* A view of the caller's memory. */
typedef struct harken_tensor {
  void* data;
  int32_t dtype;       /* harken_dtype */
  int32_t device_type; /* harken_device_type */
  int32_t device_index;
  int32_t rank;
  int64_t shape[HARKEN_MAX_RANK];
  int64_t strides[HARKEN_MAX_RANK]; /* In elements. */
  const char* name;                 /* What error messages call it; NULL means the name of its field. */
} harken_tensor;

/* What turns queries and keys into weights. */
typedef struct harken_options {
  size_t size; /* sizeof(harken_options) */
  int32_t has_softmax_scale;
  float softmax_scale; /* Read if has_softmax_scale; the default is 1 / sqrt(D), or with qv 1 / sqrt(D + Dv). */
  float softcap;       /* 0 means none. */
  int32_t causal;
  int32_t has_window;
  int32_t invariance;           /* harken_invariance */
  int64_t window_size[2];       /* Left and right, read if has_window. A negative bound means none. */
  harken_tensor alibi_slopes;   /* Optional, [Hq] or [B, Hq], of any float type. */
  harken_tensor learnable_sink; /* Optional, [Hq], of any float type. */
  float dropout_p;              /* At least 0 and less than 1. */
  harken_tensor dropout_seed;   /* With dropout_p: int64, [2], on q's device. The same values give the same mask. */
  /* Queries and keys, where 0 means 1. An entry of key_indices names a block of that many keys, and unless the call is
   * packed, a list serves that many queries. */
  int64_t index_block_size[2];
  int64_t share_prefixes; /* Pages that several requests start with are found and read once. It changes no bit. */
} harken_options;

/* The tensors of a forward pass. cu_seqlens_q makes the call packed, and block_table makes its keys paged. */
typedef struct harken_forward_args {
  size_t size;                 /* sizeof(harken_forward_args) */
  harken_tensor q;             /* Dense [B, Sq, Hq, D]; packed [total_q, Hq, D]. */
  harken_tensor k;             /* Dense [B, Sk, Hkv, D]; packed [total_k, Hkv, D]; paged [pages, page_size, Hkv, D]. */
  harken_tensor v;             /* As k, with Dv columns. */
  harken_tensor out;           /* As q, with Dv columns. */
  harken_tensor lse;           /* Optional, float32. Dense [B, Hq, Sq]; packed [Hq, total_q]. */
  harken_tensor cu_seqlens_q;  /* [B + 1] */
  harken_tensor cu_seqlens_k;  /* [B + 1]; optional for paged keys with seqused_k. */
  harken_tensor seqused_k;     /* Optional, [B]: the number of keys of each sequence. */
  harken_tensor block_table;   /* [B, width] */
  harken_tensor v_block_table; /* Optional, [B, width]: v's own pages. */
  int64_t max_seqlen_q;        /* Optional hints, which change no bit. */
  int64_t max_seqlen_k;
  /* Optional, with dropout_p: [B, Hq, queries, keys] in q's type, with room for every sequence. It gets
   * exp(score - the row's largest), negated where dropped, and zero where there is no visible key. */
  harken_tensor s_dmask;
  /* Optional, for a 16-bit out that a backward pass will read: uint8, of out's shape, contiguous and 8-byte aligned. It
   * gets the bits that rounding out drops. Only a provider with a backward pass takes it, and it changes no other bit.
   */
  harken_tensor out_remainder;
  /* Optional, [B]: only so many of each sequence's first queries are real, and masks align to those. The rest are
   * padding, where out is zero and lse is -inf. */
  harken_tensor seqused_q;
  /* Optional, for FP8 tensors: an element stands for its value times its descale, which is 1 by default. float32, of a
   * shape that broadcasts to [B, Hkv]. One of rank 0 may be on the CPU in any call, and is then read at once. */
  harken_tensor q_descale;
  harken_tensor k_descale;
  harken_tensor v_descale;
  /* Optional, as q with Dv columns, and with q's descale: a score is then scale * (q.k + qv.v). It has no backward
   * pass. */
  harken_tensor qv;
  /* Optional, int32 or int64: the keys that each query sees, counted from its sequence's first. Dense [B or 1, Sq, H,
   * n]; packed [total_q, H, n]; H is 1, Hkv or Hq. An entry outside the sequence is skipped, and a repeated one counts
   * again. */
  harken_tensor key_indices;
  /* Optional, int32 or int64: a query sees the keys from its first number up to its second, which are clipped to the
   * sequence. Dense [B or 1, Sq, 2]; packed [total_q, 2]. */
  harken_tensor key_ranges;
  /* Optional: boolean, where true is visible, or of any float type, and added to the scores after the softcap. Dense:
   * it broadcasts to [B, Hq, Sq, Sk]. Packed: [Hq or 1, total_q, W], for each sequence's last W keys. */
  harken_tensor attn_mask;
} harken_forward_args;

/* The tensors of the backward pass of a dense or packed call. Its options are those of the forward pass. */
typedef struct harken_backward_args {
  size_t size;     /* sizeof(harken_backward_args) */
  harken_tensor q; /* The fields down to max_seqlen_k are those of harken_forward_args. */
  harken_tensor k;
  harken_tensor v;
  harken_tensor out; /* Read as given, so these two may have been merged over further keys. */
  harken_tensor lse;
  harken_tensor cu_seqlens_q;
  harken_tensor cu_seqlens_k;
  harken_tensor seqused_k;
  int64_t max_seqlen_q;
  int64_t max_seqlen_k;
  harken_tensor dout; /* The gradient of out. */
  harken_tensor dlse; /* Optional: that of lse. */
  harken_tensor dq;   /* Each of these three has the shape and type of its input, and is overwritten whole. */
  harken_tensor dk;
  harken_tensor dv;
  harken_tensor dsink;   /* Optional, with learnable_sink: float32, [Hq]. Overwritten too. */
  int32_t deterministic; /* The gradients must repeat bit for bit. */
  /* Optional: what the forward pass or the merge wrote beside this out. Without it, dq and dk lose accuracy where V has
   * a mean. Zeros are the same as none. */
  harken_tensor out_remainder;
  harken_tensor seqused_q; /* These four are those of the forward pass. */
  harken_tensor key_indices;
  harken_tensor key_ranges;
  harken_tensor attn_mask;
  harken_tensor dattn_mask; /* Optional, with a float attn_mask: float32, of its shape. Overwritten whole. */
} harken_backward_args;

/* The tensors of a call on a KV cache. block_table makes the cache paged. k and v are stored in it before the queries
 * attend. */
typedef struct harken_kvcache_args {
  size_t size;                   /* sizeof(harken_kvcache_args) */
  harken_tensor q;               /* [B, Sq, Hq, D] */
  harken_tensor k_cache;         /* Contiguous [Bc, capacity, Hkv, D]; paged [pages, page_size, Hkv, D]. */
  harken_tensor v_cache;         /* As k_cache, with Dv columns. */
  harken_tensor out;             /* As q, with Dv columns. */
  harken_tensor lse;             /* Optional, float32, [B, Hq, Sq]. */
  harken_tensor k;               /* Optional, [B, Snew, Hkv, D]. Needs cache_seqlens or cache_seqlen. */
  harken_tensor v;               /* As k, with Dv columns. Optional if v_cache is a view of k_cache's columns. */
  harken_tensor rotary_cos;      /* Optional, [positions, pairs], of any float type. Needs k and rotary_sin. */
  harken_tensor rotary_sin;      /* As rotary_cos. */
  harken_tensor cache_seqlens;   /* Optional, [B]: lengths before the call. Negative marks a padding request. */
  harken_tensor cache_batch_idx; /* Optional, [B]: each request's row of a contiguous cache. */
  harken_tensor cache_leftpad;   /* Optional, [B]: where each request's keys start in a contiguous cache. */
  harken_tensor block_table;     /* Optional, [B, width]. */
  harken_tensor v_block_table;   /* Optional, [B, width]: v_cache's own pages. */
  int32_t rotary_interleaved;    /* Pair i is columns 2i and 2i + 1, rather than i and i + pairs. */
  int32_t has_cache_seqlen;
  int64_t cache_seqlen;    /* Read if has_cache_seqlen: one length for all. With no lengths at all the cache is full. */
  harken_tensor q_descale; /* As in harken_forward_args. New keys and values that are not FP8 are divided by theirs. */
  harken_tensor k_descale;
  harken_tensor v_descale;
  harken_tensor qv; /* These three are as in a dense call of harken_forward_args. RoPE leaves qv as it is. */
  harken_tensor key_indices;
  harken_tensor key_ranges;
  harken_tensor attn_mask; /* Optional, [B or 1, Hq or 1, Sq, W], for each request's last W keys. */
} harken_kvcache_args;

/* Rows of keys and values, and the slots of a paged cache that they go to. */
typedef struct harken_scatter_args {
  size_t size;                /* sizeof(harken_scatter_args) */
  harken_tensor key;          /* [tokens or more, Hkv, D] */
  harken_tensor value;        /* [tokens or more, Hkv, Dv]. Without this and value_cache, only keys are stored. */
  harken_tensor key_cache;    /* [pages, page_size, Hkv, D] */
  harken_tensor value_cache;  /* [pages, page_size, Hkv, Dv] */
  harken_tensor slot_mapping; /* [tokens]: page * page_size + row. A negative slot writes nothing. */
  harken_tensor k_descale;    /* As in harken_kvcache_args, but of a shape that broadcasts to [Hkv]. */
  harken_tensor v_descale;
} harken_scatter_args;

/* Two results for the same queries over different keys, and the result over all those keys. */
typedef struct harken_merge_args {
  size_t size;         /* sizeof(harken_merge_args) */
  harken_tensor out_a; /* Dense [B, Sq, Hq, Dv]; packed [total_q, Hq, Dv]. Unread where lse_a is -inf. */
  harken_tensor lse_a; /* float32. Dense [B, Hq, Sq]; packed [Hq, total_q]. */
  harken_tensor out_b;
  harken_tensor lse_b;
  harken_tensor out;
  harken_tensor lse;
  /* All three or none, each as in harken_forward_args. With them, merging many parts adds little rounding. */
  harken_tensor out_a_remainder;
  harken_tensor out_b_remainder;
  harken_tensor out_remainder;
} harken_merge_args;

#define HARKEN_CONTROL_BYTES 16384

/* Where and with what a call runs. A GPU call that lacks the workspace that it needs borrows it from its stream's
 * memory pool, at the cost of a few microseconds. */
typedef struct harken_context {
  size_t size;          /* sizeof(harken_context) */
  const char* provider; /* NULL means HARKEN_PROVIDER from the environment, else the best one. */
  void* stream;         /* A cudaStream_t of the tensors' device; NULL is the default stream. */
  /* Optional, for a caller who wants to own all device memory; else the library keeps these blocks.
   * HARKEN_CONTROL_BYTES on the device, 16-byte aligned, zeroed once by the caller and left zeroed by every call. Calls
   * that may run at the same time need one each: keep one per stream and per captured graph. */
  void* control;
  void* workspace; /* On the device, 16-byte aligned. Its contents do not matter. */
  size_t workspace_bytes;
  /* Optional. While attention or its backward pass runs on the CPU, the calling thread calls this about ten times a
   * second. A result other than 0 ends the call with HARKEN_INTERRUPTED. A cache call has stored its new keys by then.
   */
  int (*should_stop)(void* argument);
  void* stop_argument;
} harken_context;

/* In the functions below, NULL options or context mean the defaults. */

/* Writes out and lse. A GPU call returns once its work is queued. */
HARKEN_API harken_status harken_forward(const harken_forward_args* args, const harken_options* options,
                                        const harken_context* context);

/* The workspace that harken_forward needs for the same arguments. It depends on shapes, never on values. */
HARKEN_API harken_status harken_forward_workspace(const harken_forward_args* args, const harken_options* options,
                                                  const harken_context* context, size_t* bytes);

/* Whether the provider named by the context, or else any, would run the call, and which. Runs nothing. */
HARKEN_API harken_status harken_forward_provider(const harken_forward_args* args, const harken_options* options,
                                                 const harken_context* context, const char** provider);

/* The same three for a call on a KV cache, which also writes the cache if k is given. */
HARKEN_API harken_status harken_kvcache(const harken_kvcache_args* args, const harken_options* options,
                                        const harken_context* context);
HARKEN_API harken_status harken_kvcache_workspace(const harken_kvcache_args* args, const harken_options* options,
                                                  const harken_context* context, size_t* bytes);
HARKEN_API harken_status harken_kvcache_provider(const harken_kvcache_args* args, const harken_options* options,
                                                 const harken_context* context, const char** provider);

/* The same three for the backward pass, which writes the gradients. Its workspace also depends on the options
 * and on the strides and alignment of the tensors, so ask with the very arguments of the call. */
HARKEN_API harken_status harken_backward(const harken_backward_args* args, const harken_options* options,
                                         const harken_context* context);
HARKEN_API harken_status harken_backward_workspace(const harken_backward_args* args, const harken_options* options,
                                                   const harken_context* context, size_t* bytes);
HARKEN_API harken_status harken_backward_provider(const harken_backward_args* args, const harken_options* options,
                                                  const harken_context* context, const char** provider);

/* Writes key_cache and value_cache: Python's reshape_and_cache_flash. Needs no control block and no workspace. */
HARKEN_API harken_status harken_scatter(const harken_scatter_args* args, const harken_context* context);

/* Writes out and lse: Python's merge_attn_states. Needs no control block and no workspace. */
HARKEN_API harken_status harken_merge(const harken_merge_args* args, const harken_context* context);

/* Whether harken_merge would run, and on which provider. Runs nothing. */
HARKEN_API harken_status harken_merge_provider(const harken_merge_args* args, const harken_context* context,
                                               const char** provider);

/* Why this thread's last failed call failed. Valid until its next call. */
HARKEN_API const char* harken_last_error(void);

HARKEN_API const char* harken_version(void);

/* A warning that no thread has taken yet, or NULL. There is at most one in a process: the first time that automatic
 * choice gives a GPU call to a provider without tensor cores. */
HARKEN_API const char* harken_take_warning(void);

/* Adds the providers of a plug-in, such as libharken_torch.so. Loading it again does nothing. */
HARKEN_API harken_status harken_load_plugin(const char* path);

/* The providers of this build and its plug-ins, best first. NULL past the last one. */
HARKEN_API const char* harken_provider_name(int32_t index);

/* HARKEN_OK if the provider can run on this machine, else HARKEN_UNSUPPORTED and the reason in harken_last_error. */
HARKEN_API harken_status harken_provider_available(const char* provider);

/* A description of a device, such as its model. NULL if there is no such device. Valid until this thread's next call.
 */
HARKEN_API const char* harken_device_name(int32_t device_type, int32_t device_index);

/* The number of the graph capture under way on a stream, or 0: with the stream, the key for a control block. */
HARKEN_API harken_status harken_capture_id(int32_t device_type, int32_t device_index, void* stream, uint64_t* id);

#ifdef __cplusplus
}
#endif

#endif /* HARKEN_HARKEN_H_ */
