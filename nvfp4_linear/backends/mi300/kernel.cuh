// The few instructions of the MI300 kernels that TileLang cannot say.
namespace nvfp4 {

using Halves = half_t __attribute__((vector_size(8)));
using Shorts = short __attribute__((vector_size(8)));

// acc[0:4] += this lane's fragment of weights x tokens. Each operand is two words a lane.
#define NVFP4_MFMA(name, instruction, Operand)                                  \
  NVFP4_INLINE void name(float *acc, uint w0, uint w1, uint x0, uint x1) {      \
    const Operand w = __builtin_bit_cast(Operand, uint2{w0, w1});               \
    const Operand x = __builtin_bit_cast(Operand, uint2{x0, x1});               \
    const float4 before = {acc[0], acc[1], acc[2], acc[3]};                     \
    const float4 after = instruction(w, x, before, 0, 0, 0);                    \
    for (int i = 0; i < 4; ++i) acc[i] = after[i];                              \
  }
NVFP4_MFMA(mfma_fp8, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8, int64_t)
NVFP4_MFMA(mfma_bfloat16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k, Shorts)
NVFP4_MFMA(mfma_float16, __builtin_amdgcn_mfma_f32_16x16x16f16, Halves)

// The nearest e4m3fnuz bytes, `a` lowest. Each conversion keeps half of a register: `b`'s is spare.
NVFP4_INLINE uint round_to_fp8(float a, float b, float c, float d) {
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, __builtin_bit_cast(int, b), false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);
}

// Each byte of `selectors`, 0 to 7, picks a byte of `low` (0 to 3) or of `high`.
NVFP4_INLINE uint pick_bytes(uint low, uint high, uint selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

// The compiler moves no instruction across this.
NVFP4_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Tells the compiler that the wave agrees on `value`, so that it is kept in a scalar register.
NVFP4_INLINE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

NVFP4_INLINE uint read_lane(uint value, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, value);
}

}  // namespace nvfp4
