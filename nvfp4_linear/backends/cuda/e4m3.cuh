// Conversions to E4M3, which GPUs have from Ada on.
namespace nvfp4 {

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

}  // namespace nvfp4
