// kernel.cuh's instructions in software, so that the rest of the kernels can be run on Hopper.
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
                                                 unsigned a3, unsigned a_scales, short a_pair,
                                                 unsigned b0, unsigned b1, unsigned b_scales,
                                                 short b_lane) {
  const int a_quad = threadIdx.x % 32 / 4 * 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = i / 2, b_quad = 4 * (2 * t + i % 2);
    const unsigned of_a = __shfl_sync(~0u, a_scales, a_quad + 2 * a_pair + r);
    const unsigned of_b = __shfl_sync(~0u, b_scales, b_quad + b_lane);
    acc[i] += twin_sum(r ? a1 : a0, r ? a3 : a2, of_a, a_quad, b0, b1, of_b, b_quad);
  }
}

// A code counts the midpoints that a size has passed. As in the instruction, a zero keeps its sign.
__device__ inline unsigned e2m1_code(float value) {
  const float size = fabsf(value);
  const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                   (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return copysignf(1, value) < 0 ? code + 8 : code;
}

__device__ inline unsigned to_e2m1(float a, float b, float c, float d, float e, float f, float g,
                                   float h) {
  const float values[] = {a, b, c, d, e, f, g, h};
  unsigned codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) codes |= e2m1_code(values[i]) << 4 * i;
  return codes;
}

__device__ inline float from_e2m1(unsigned codes, int nibble) {
  return e2m1_value(codes >> 4 * nibble);
}

}  // namespace nvfp4
