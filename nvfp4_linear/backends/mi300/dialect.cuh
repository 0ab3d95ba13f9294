// All of HIP that our generated source uses. It stands in for the headers of ROCm and TileLang, so
// that the kernels need nothing but clang, and compile to the same code with ROCm as without it.
#ifdef __HIP__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared, aligned(16)))
// With room for two waves a SIMD, clang keeps accumulators in VGPRs, which the VALU can read.
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(2)))
#endif
#define __align__(bytes) __attribute__((aligned(bytes)))
#define NVFP4_INLINE __device__ inline __attribute__((always_inline))

using int64_t = __INT64_TYPE__;
using uint = unsigned;
using ushort = unsigned short;
using uchar = unsigned char;
using half_t = _Float16;
using uint2 = uint __attribute__((vector_size(8)));
using uint4 = uint __attribute__((vector_size(16)));
using float4 = float __attribute__((vector_size(16)));

struct Index {
  uint x;
};
#define threadIdx (Index{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (Index{__builtin_amdgcn_workgroup_id_x()})

template <typename T>
NVFP4_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
NVFP4_INLINE T max(T a, T b) {
  return a < b ? b : a;
}

NVFP4_INLINE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
