// Blackwell's FP4 instructions, which TileLang 0.1.12 cannot say. The MMA is SM120's alone.
namespace nvfp4 {

// acc[16 x 8] += A[16 x 64] B[8 x 64]^T, in E2M1 with an E4M3 scale for every 16 columns.
// With lane = 4 g + t, and each register's lowest nibble or byte first:
//
//     a0, a1   rows g and g + 8, columns 8t to 8t + 7       a2, a3   the same, 32 columns on
//     b0       row g, columns 8t to 8t + 7                  b1       the same, 32 columns on
//     a_scales of row g where t = 2 a_pair, and of row g + 8 in the lane after
//     b_scales of row g where t = b_lane
//     acc[2r + j]   row g + 8r of A with row 2t + j of B
__device__ __forceinline__ void block_scaled_mma(float *acc, unsigned a0, unsigned a1, unsigned a2,
                                                 unsigned a3, unsigned a_scales, short a_pair,
                                                 unsigned b0, unsigned b1, unsigned b_scales,
                                                 short b_lane) {
  asm volatile(
      "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, %11}, {%12}, {0, %13};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(a_scales), "h"(a_pair),
        "r"(b_scales), "h"(b_lane));
}

// The nearest codes, the first lowest. Ties go to the even code, and what is too large to 6.
__device__ __forceinline__ unsigned to_e2m1(float a, float b, float c, float d, float e, float f,
                                            float g, float h) {
  unsigned codes;
  asm("{ .reg .b8 b0, b1, b2, b3;"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;  cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;  cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;"
      "mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d), "f"(e), "f"(f), "f"(g), "f"(h));
  return codes;
}

// The value of one of those codes. The two of a byte share one conversion.
__device__ __forceinline__ float from_e2m1(unsigned codes, int nibble) {
  float low, high;
  asm("{ .reg .b8 pair; .reg .b32 halves; .reg .b16 low, high;"
      "cvt.u8.u32 pair, %2;  cvt.rn.f16x2.e2m1x2 halves, pair;  mov.b32 {low, high}, halves;"
      "cvt.f32.f16 %0, low;  cvt.f32.f16 %1, high; }"
      : "=f"(low), "=f"(high)
      : "r"(codes >> nibble / 2 * 8));
  return nibble % 2 ? high : low;
}

}  // namespace nvfp4
