// The instructions that the NVIDIA kernels share and that TileLang cannot say, or not for Ampere.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace nvfp4 {

__device__ __forceinline__ unsigned shared_address(const void *pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Each lane gets its own `value` back, but the compiler cannot tell.
template <typename T>
__device__ __forceinline__ T kept(T value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// A shared-memory address that is `kept`, and known to be the same in every lane.
__device__ __forceinline__ unsigned warp_address(const void *pointer) {
  return __shfl_sync(~0u, shared_address(pointer), 0);
}

// The thread's index, read here and now. What is worked out from it cannot be hoisted above a loop.
__device__ __forceinline__ int thread_anew() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Both 16-bit floats of `pair`, times the low or the high one of `scales`.
template <typename Pair>
__device__ __forceinline__ unsigned scale_pair(unsigned pair, unsigned scales, bool high) {
  const Pair both = reinterpret_cast<Pair &>(scales);
  const auto scale = high ? both.y : both.x;
  Pair product = __hmul2(reinterpret_cast<Pair &>(pair), Pair(scale, scale));
  return reinterpret_cast<unsigned &>(product);
}

// Two E5M3 scales, at bits 4 to 11 of each half, as bfloat16s worth scale x 2^119. Setting the top
// exponent bits makes a zero 2^97, so that is subtracted; any other scale is too large to notice.
template <bool kHasOtherBits>
__device__ __forceinline__ unsigned bfloat16_scales(unsigned bytes) {
  constexpr unsigned kTop = 0x70007000;
  if constexpr (kHasOtherBits) {
    asm("lop3.b32 %0, %0, 0x0FF00FF0, %1, 0xEA;" : "+r"(bytes) : "r"(kTop));
  } else {
    bytes += kTop;  // which joins the shift before it
  }
#if __CUDA_ARCH__ >= 900
  asm("sub.bf16x2 %0, %0, %1;" : "+r"(bytes) : "r"(kTop));
#else  // times one, plus its negative
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(bytes) : "r"(0x3F803F80), "r"(kTop | 0x80008000));
#endif
  return bytes;
}

template <typename Pair>
__device__ __forceinline__ float widen(unsigned pair, bool high) {
  if constexpr (std::is_same_v<Pair, __half2>) {
    const __half2 both = reinterpret_cast<__half2 &>(pair);
    return high ? both.y : both.x;
  }
  return __uint_as_float(high ? pair & 0xFFFF0000 : pair << 16);
}

template <typename Pair>
__device__ __forceinline__ unsigned narrow(float low, float high) {
  Pair both;
  if constexpr (std::is_same_v<Pair, __half2>) {
    both = __floats2half2_rn(low, high);
  } else {
    both = __floats2bfloat162_rn(low, high);
  }
  return reinterpret_cast<unsigned &>(both);
}

// Of `low` and `high`, the bytes that the nibbles of `selector` number. Adding 8 to a nibble gives
// copies of that byte's top bit.
__device__ __forceinline__ unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// a / b for a >= 0 and a quotient up to 2^20, in a third of the time that `/` takes.
__device__ __forceinline__ int divide(int a, int b) {
  const int near = __float2int_rn(__fdividef(a, b));
  return near - (near * b > a);
}

// Spin until `is_ready()`. A watched wait gives up after 4 to 9 seconds, or as soon as another
// has, and says so in `stalled`: the kernel then runs to its end, with a result that is not used.
template <typename Test>
__device__ __forceinline__ void spin(Test is_ready, volatile int *stalled, bool is_watched) {
  if (__builtin_expect(!is_watched, true)) {
    while (!is_ready()) {
    }
    return;
  }
  unsigned start, now;  // in units of 2^32 ns
  asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(start));
  while (!is_ready()) {
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
    if (*stalled || now - start > 1) {
      *stalled = 1;
      return;
    }
  }
}

template <int kCount>
__device__ __forceinline__ void init_barriers(unsigned first, int arrivals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(first + 8 * i), "r"(arrivals) : "memory");
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;");
#endif
}

__device__ __forceinline__ void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrive, and let the phase last until TMA has brought `bytes`.
__device__ __forceinline__ void expect_bytes(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ bool has_ended(unsigned barrier, int phase) {
  unsigned ended;
  asm volatile("{ .reg .pred p;  mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
               "selp.u32 %0, 1, 0, p; }"
               : "=r"(ended)
               : "r"(barrier), "r"(phase)
               : "memory");
  return ended;
}

// The same, but it may wait a while.
__device__ __forceinline__ bool ends_soon(unsigned barrier, int phase) {
  unsigned ended;
  asm volatile("{ .reg .pred p;"
#if __CUDA_ARCH__ >= 900
               "mbarrier.try_wait.parity.shared.b64 p, [%1], %2, 10000000;"  // sleeps up to 10 ms
#else
               "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;  @!p nanosleep.u32 20;"
#endif
               "selp.u32 %0, 1, 0, p; }"
               : "=r"(ended)
               : "r"(barrier), "r"(phase)
               : "memory");
  return ended;
}

__device__ __forceinline__ void await_phase(unsigned barrier, int phase, int *stalled,
                                            bool is_watched) {
  const auto is_ready = [=] { return ends_soon(barrier, phase); };
  if (__builtin_expect(!is_ready(), false)) spin(is_ready, stalled, is_watched);
}

// A flag lives in uninitialised memory, so "raised" is a 64-bit value that nothing else writes
// (a pair of NaNs, were it float32 data), and whoever sees it lowers it again.
constexpr unsigned long long kRaised = 0x7F9E3779FF8A7C15;

__device__ __forceinline__ void raise_flag(void *flag) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(kRaised) : "memory");
}

__device__ __forceinline__ void take_flag(void *flag, int *stalled, bool is_watched) {
  const auto is_raised = [=] {
    unsigned long long seen;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    return seen == kRaised;
  };
  spin(is_raised, stalled, is_watched);
  asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(flag) : "memory");
}

// Two floats and a raised flag in one access of 16 bytes, which therefore needs no fence.
__device__ __forceinline__ void post_pair(void *slot, float a, float b) {
  asm volatile("{ .reg .b64 pair;  .reg .b128 both;  mov.b64 pair, {%1, %2};  mov.b128 both, {pair, %3};"
               "st.relaxed.gpu.global.b128 [%0], both; }" ::"l"(slot), "f"(a), "f"(b), "l"(kRaised)
               : "memory");
}

// Wait for `kPairs` pairs, 32 slots apart, from each of `count` peers, and add them in order.
template <int kPairs, int kPeers>
__device__ __forceinline__ void add_pairs(float *acc, float *first, int peer_stride, int count,
                                          int *stalled, bool is_watched) {
  float2 pairs[kPeers * kPairs];
  const auto slot = [=](int i) { return first + i / kPairs * peer_stride + i % kPairs * 32 * 4; };
  const auto are_posted = [&] {
    unsigned long long flags[kPeers * kPairs], wrong = 0;
#pragma unroll
    for (int i = 0; i < kPeers * kPairs; ++i) {
      flags[i] = kRaised;
      if (i / kPairs >= count) continue;
      asm volatile("{ .reg .b64 pair;  .reg .b128 both;  ld.relaxed.gpu.global.b128 both, [%3];"
                   "mov.b128 {pair, %2}, both;  mov.b64 {%0, %1}, pair; }"
                   : "=f"(pairs[i].x), "=f"(pairs[i].y), "=l"(flags[i])
                   : "l"(slot(i))
                   : "memory");
    }
#pragma unroll
    for (const auto flag : flags) wrong |= flag ^ kRaised;
    return !wrong;
  };
  spin(are_posted, stalled, is_watched);
#pragma unroll
  for (int i = 0; i < kPeers * kPairs; ++i) {
    if (i / kPairs >= count) continue;
    acc[i % kPairs * 2] += pairs[i].x;
    acc[i % kPairs * 2 + 1] += pairs[i].y;
    asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(slot(i) + 2) : "memory");
  }
}

}  // namespace nvfp4
