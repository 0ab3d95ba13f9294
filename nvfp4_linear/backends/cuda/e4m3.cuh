// Scaling for E4M3, and conversions to and from it, which GPUs have from Ada on.
namespace nvfp4 {

// The larger magnitudes of two pairs, with any sign. NaN is the largest.
template <typename Pair>
__device__ __forceinline__ unsigned amax_pair(unsigned a, unsigned b) {
  if constexpr (std::is_same_v<Pair, __half2>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// The bytes nearest to four floats, the first lowest. What is too large becomes 448.
__device__ __forceinline__ unsigned to_e4m3(float a, float b, float c, float d) {
  unsigned bytes;
  asm("{ .reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Two E4M3 bytes as float16s.
__device__ __forceinline__ unsigned e4m3_to_halves(unsigned short bytes) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  return halves;
}

// The E4M3 bytes nearest to two pairs of float16s.
__device__ __forceinline__ unsigned halves_to_e4m3(unsigned low, unsigned high) {
  asm("{ .reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f16x2 low, %0;  cvt.rn.satfinite.e4m3x2.f16x2 high, %1;"
      "mov.b32 %0, {low, high}; }"
      : "+r"(low)
      : "r"(high));
  return low;
}

}  // namespace nvfp4
