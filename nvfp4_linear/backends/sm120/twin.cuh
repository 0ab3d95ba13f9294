// kernel.cuh's one instruction in software, so that the rest of the kernel can be run on Hopper.
namespace nvfp4 {

__device__ inline float e2m1_value(unsigned code) {
  const int exponent = code >> 1 & 3, mantissa = code & 1;
  const float size = exponent ? (2 + mantissa << exponent) * 0.25f : mantissa * 0.5f;
  return code & 8 ? -size : size;
}

// The instruction ignores a scale's top bit, and takes 0x7F for NaN.
__device__ inline float ue4m3_value(unsigned byte) {
  const int exponent = byte >> 3 & 15, mantissa = byte & 7;
  if (exponent == 15 && mantissa == 7) return nanf("");
  return exponent ? (8 + mantissa << exponent) / 1024.0f : mantissa / 512.0f;
}

// One sum. The rows' codes are spread over the quads at `a_quad` and `b_quad`.
__device__ __noinline__ float twin_sum(unsigned a_low, unsigned a_high, unsigned a_scales,
                                       int a_quad, unsigned b_low, unsigned b_high,
                                       unsigned b_scales, int b_quad) {
  float sum = 0;
#pragma unroll 1
  for (int column = 0; column < 64; column += 8) {
    const int t = column % 32 / 8, byte = column / 16 * 8;
    const unsigned a = __shfl_sync(~0u, column < 32 ? a_low : a_high, a_quad + t);
    const unsigned b = __shfl_sync(~0u, column < 32 ? b_low : b_high, b_quad + t);
    float part = 0;
    for (int bit = 0; bit < 32; bit += 4) part += e2m1_value(a >> bit) * e2m1_value(b >> bit);
    sum += part * ue4m3_value(a_scales >> byte) * ue4m3_value(b_scales >> byte);
  }
  return sum;
}

__device__ __forceinline__ void block_scaled_mma(float *acc, unsigned a0, unsigned a1, unsigned a2,
                                                 unsigned a3, unsigned a_scales, unsigned b0,
                                                 unsigned b1, unsigned b_scales) {
  const int a_quad = threadIdx.x % 32 / 4 * 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = i / 2, b_quad = 4 * (2 * t + i % 2);
    acc[i] += twin_sum(r ? a1 : a0, r ? a3 : a2, __shfl_sync(~0u, a_scales, a_quad + r), a_quad,
                        b0, b1, __shfl_sync(~0u, b_scales, b_quad), b_quad);
  }
}

}  // namespace nvfp4
