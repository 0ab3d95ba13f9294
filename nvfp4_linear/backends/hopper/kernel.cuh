// The few instructions of the Hopper kernel that TileLang cannot say.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace nvfp4 {

// Both 16-bit floats of `pair`, times the low or the high one of `scales`.
template <typename Pair>
__device__ __forceinline__ unsigned scale_pair(unsigned pair, unsigned scales, bool high) {
  const Pair both = reinterpret_cast<Pair &>(scales);
  const auto scale = high ? both.y : both.x;
  Pair product = __hmul2(reinterpret_cast<Pair &>(pair), Pair(scale, scale));
  return reinterpret_cast<unsigned &>(product);
}

// Two scale bytes, at bits 4 to 11 of each half, as bfloat16s worth scale x 2^119. Setting the top
// exponent bits makes a zero 2^97, so that is subtracted; any other scale is too large to notice.
__device__ __forceinline__ unsigned bfloat16_scales(unsigned bytes) {
  constexpr unsigned kTop = 0x70007000;
  asm("lop3.b32 %0, %0, 0x0FF00FF0, %1, 0xEA;  sub.bf16x2 %0, %0, %1;" : "+r"(bytes) : "r"(kTop));
  return bytes;
}

// WGMMA's descriptor of swizzled 128-byte rows, from `row` of the shared `buffer` on. The shuffle
// shows the compiler that the warp agrees on it, so offsets are added in uniform registers.
__device__ __forceinline__ unsigned long long describe_panels(const void *buffer, unsigned row) {
  constexpr unsigned long long kSwizzle128 = 1ull << 62, kEightRowsApart = 1024ull / 16 << 32;
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(buffer)) / 16 + row * 8;
  return kSwizzle128 | kEightRowsApart | (__shfl_sync(~0u, address, 0) & 0x3FFF);
}

__device__ __forceinline__ void prefetch(const void *address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// A flag lives in uninitialised memory, so "raised" is a 64-bit value that nothing else writes
// (a pair of NaNs, were it float32 data), and whoever sees it lowers it again.
constexpr unsigned long long kRaised = 0x7F9E3779FF8A7C15;

__device__ __forceinline__ void raise_flag(void *flag) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(kRaised) : "memory");
}

__device__ __forceinline__ void take_flag(void *flag) {
  unsigned long long seen;
  do {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  } while (seen != kRaised);
  asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(flag) : "memory");
}

}  // namespace nvfp4
