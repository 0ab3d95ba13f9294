// The few instructions of the Hopper kernels that TileLang cannot say.
namespace nvfp4 {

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
  const unsigned address = shared_address(buffer) / 16 + row * 8;
  return kSwizzle128 | kEightRowsApart | (__shfl_sync(~0u, address, 0) & 0x3FFF);
}

__device__ __forceinline__ void prefetch(const void *address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

}  // namespace nvfp4
