// Single PTX instructions that the NVIDIA kernels share. Shared memory is named by its 32-bit address.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/elements.cuh"
#include "gpu/tensor_core/types.hpp"

#define HARKEN_DEVICE __device__ __forceinline__

namespace harken::tensor_core {

inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr float kInfinity = __builtin_huge_valf();

// Volatile, or the compiler would keep all that derives from it in registers, of which the producers have few.
HARKEN_DEVICE int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(0 <= lane && lane < 32);
  return lane;
}

HARKEN_DEVICE uint32_t thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < 1024);
  return thread;
}

// Tells the compiler that every lane holds this value, so that it may live in a uniform register.
template <typename T>
HARKEN_DEVICE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

HARKEN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// exp2f would add instructions to handle denormal results.
HARKEN_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HARKEN_DEVICE float log2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HARKEN_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HARKEN_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

HARKEN_DEVICE float min_keeping_nan(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

template <typename Element>
HARKEN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (Limits<Element>::kIsFp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
HARKEN_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (Limits<Element>::kIsFp16) {
    return {gpu::Float16::decode(pair), gpu::Float16::decode(pair >> 16)};
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

HARKEN_DEVICE uint32_t pack_finite_halves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

HARKEN_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// To two pairs of float16. From sm_89 on. A shift in place of the move would cost an instruction.
HARKEN_DEVICE uint2 convert_e4m3(uint32_t word) {
  uint2 halves;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\ncvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, "
      "high;\n}"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(word));
  return halves;
}

// From sm_89 on.
HARKEN_DEVICE uint32_t pack_e4m3(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// One instruction, where the compiler would spend four.
HARKEN_DEVICE const uint4* piece_at(uint64_t address, uint32_t pieces) {
  asm("mad.wide.u32 %0, %1, 16, %0;" : "+l"(address) : "r"(pieces));
  return reinterpret_cast<const uint4*>(address);
}

// Writes zeros instead, and reads nothing, unless `live`.
HARKEN_DEVICE void copy_async_16(uint32_t to, const void* from, bool live) {
  asm volatile(
      "{\n.reg .pred ignore;\nsetp.eq.b32 ignore, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, ignore;\n}" ::"r"(
          to),
      "l"(from), "r"(static_cast<int>(live))
      : "memory");
}

// These two go through L1, for bytes that many blocks want at once. L2 would serve those one after another.
HARKEN_DEVICE void copy_cached_16_if(bool condition, uint32_t to, uint64_t from) {
  asm volatile(
      "{\n.reg .pred copy;\nsetp.ne.b32 copy, %2, 0;\n@copy cp.async.ca.shared.global [%0], [%1], 16;\n}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(condition))
      : "memory");
}

// Reads only the first `bytes`, and writes zeros for the rest.
HARKEN_DEVICE void copy_cached_part_of_16(uint32_t to, uint64_t from, int32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same with a policy for L2.
HARKEN_DEVICE void copy_async_16(uint32_t to, const void* from, bool live, uint64_t policy) {
  asm volatile(
      "{\n.reg .pred ignore;\nsetp.eq.b32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, ignore, %3;\n}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(live)), "l"(policy)
      : "memory");
}

// The same, but it writes nothing unless `condition` holds.
HARKEN_DEVICE void copy_async_16_if(bool condition, uint32_t to, const void* from, bool live, uint64_t policy) {
  asm volatile(
      "{\n.reg .pred ignore, copy;\nsetp.eq.b32 ignore, %2, 0;\nsetp.ne.b32 copy, %4, 0;\n"
      "@copy cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, ignore, %3;\n}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(live)), "l"(policy), "r"(static_cast<int>(condition))
      : "memory");
}

HARKEN_DEVICE void copy_async_4(uint32_t to, const void* from, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(live ? 4 : 0) : "memory");
}

HARKEN_DEVICE void copy_through_l1_if(bool condition, uint32_t to, const void* word) {
  asm volatile(
      "{\n.reg .pred copy;\nsetp.ne.b32 copy, %2, 0;\n@copy cp.async.ca.shared.global [%0], [%1], 4;\n}" ::"r"(to),
      "l"(word), "r"(static_cast<int>(condition)));
}

HARKEN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
HARKEN_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

HARKEN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// By a whole warp.
HARKEN_DEVICE void zero_shared(uint32_t begin, uint32_t end) {
#pragma unroll 2
  for (uint32_t to = begin + 16 * lane_index(); to < end; to += 16 * 32) {
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(to) : "memory");
  }
}

HARKEN_DEVICE void store_shared(uint32_t to, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value) : "memory");
}

HARKEN_DEVICE void store_shared_8(uint32_t to, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(low), "f"(high) : "memory");
}

HARKEN_DEVICE void store_shared_16(uint32_t to, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

HARKEN_DEVICE uint32_t load_shared(uint32_t from) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  return value;
}

HARKEN_DEVICE float2 load_shared_8(uint32_t from) {
  float2 value;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(from) : "memory");
  return value;
}

HARKEN_DEVICE uint4 load_shared_16(uint32_t from) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(from)
               : "memory");
  return value;
}

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
HARKEN_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(address));
  return matrices;
}

HARKEN_DEVICE uint4 load_matrices_transposed(uint32_t address) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(address));
  return matrices;
}

// Of an 8 x 8 matrix in a warp's registers.
HARKEN_DEVICE uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// From sm_90 on.
HARKEN_DEVICE void store_matrices(uint32_t address, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(matrices.x),
               "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

HARKEN_DEVICE void add_global(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

HARKEN_DEVICE void store_global_16_if(bool condition, void* to, uint4 value) {
  asm volatile(
      "{\n.reg .pred store;\nsetp.ne.b32 store, %0, 0;\n@store st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(
          static_cast<int>(condition)),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

HARKEN_DEVICE void store_global_8_if(bool condition, void* to, uint2 value) {
  asm volatile("{\n.reg .pred store;\nsetp.ne.b32 store, %0, 0;\n@store st.global.v2.b32 [%1], {%2, %3};\n}" ::"r"(
                   static_cast<int>(condition)),
               "l"(to), "r"(value.x), "r"(value.y)
               : "memory");
}

// These leave `value` alone unless `condition` holds. The compiler would branch, and work out each address anew.
HARKEN_DEVICE void load_if(bool condition, const uint32_t* from, uint32_t& value) {
  asm volatile("{\n.reg .pred load;\nsetp.ne.b32 load, %1, 0;\n@load ld.global.u32 %0, [%2];\n}"
               : "+r"(value)
               : "r"(static_cast<int>(condition)), "l"(from));
}

HARKEN_DEVICE void load_past_l1_if(bool condition, const void* from, float2& value) {
  asm volatile("{\n.reg .pred load;\nsetp.ne.b32 load, %2, 0;\n@load ld.global.cg.v2.f32 {%0, %1}, [%3];\n}"
               : "+f"(value.x), "+f"(value.y)
               : "r"(static_cast<int>(condition)), "l"(from));
}

HARKEN_DEVICE void load_past_l1_if(bool condition, const void* from, float4& value) {
  asm volatile("{\n.reg .pred load;\nsetp.ne.b32 load, %4, 0;\n@load ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%5];\n}"
               : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
               : "r"(static_cast<int>(condition)), "l"(from));
}

// The same for data that no cache need keep, and that was written before this kernel began.
HARKEN_DEVICE void load_once_if(bool condition, const void* from, float4& value) {
  asm volatile("{\n.reg .pred load;\nsetp.ne.b32 load, %4, 0;\n@load ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%5];\n}"
               : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
               : "r"(static_cast<int>(condition)), "l"(from));
}

// From sm_90 on: the two sides of Grid::overlaps. The wait ends once that kernel has, and its writes can be seen.
HARKEN_DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
HARKEN_DEVICE void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A named barrier opens once `threads` have reached it, by either call. Barrier 0 is __syncthreads.
HARKEN_DEVICE void named_barrier_wait(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// For warps that wait at different places in the code, which PTX forbids for the one above.
HARKEN_DEVICE void named_barrier_wait_apart(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

HARKEN_DEVICE void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Waits likewise, and says whether any of the threads passed true.
HARKEN_DEVICE bool named_barrier_any(int name, int threads, bool condition) {
  uint32_t any;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(static_cast<int>(condition))
               : "memory");
  return any != 0;
}

// Leaves the counter's earlier value in `before`. atomicAdd would wait for it, to share it among the lanes.
HARKEN_DEVICE void count_if(bool condition, uint32_t* counter, uint32_t& before) {
  asm volatile("{\n.reg .pred count;\nsetp.ne.b32 count, %2, 0;\n@count atom.global.inc.u32 %0, [%1], 0xffffffff;\n}"
               : "=r"(before)
               : "l"(counter), "r"(static_cast<int>(condition))
               : "memory");
}

// Counts modulo `callers`, after this thread's earlier writes, and does not wait for an answer.
HARKEN_DEVICE void count_release(uint32_t* counter, uint32_t callers) {
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(callers - 1) : "memory");
}

HARKEN_DEVICE uint32_t load_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Counts this caller and says whether it is the last of `callers`, leaving the counter zero if so. The last one sees
// what the others wrote before they were counted.
HARKEN_DEVICE bool count_and_test_last(uint32_t* counter, uint32_t callers) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(callers - 1)
               : "memory");
  return before == callers - 1;
}

}  // namespace harken::tensor_core
