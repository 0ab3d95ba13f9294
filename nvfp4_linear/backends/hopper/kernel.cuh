// The few instructions of the Hopper kernels that TileLang cannot say.
namespace nvfp4 {

// epilogue.Gate, with limits that keep a NaN and a sigmoid that is good to about 22 bits.
__device__ __forceinline__ float gated(float gate, float up, float gate_limit, float up_limit,
                                       float linear, float cubic, float offset) {
  constexpr float kMinusLog2E = -1.44269504f;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(gate_limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(up_limit));
  float sigmoid = gate * fmaf(cubic * kMinusLog2E * gate, gate, linear * kMinusLog2E);
  asm("ex2.approx.ftz.f32 %0, %0;  add.f32 %0, %0, 1.0;  rcp.approx.ftz.f32 %0, %0;"
      : "+f"(sigmoid));
  return gate * sigmoid * (up + offset);
}

// One lane arrives. A branch in its place would make ptxas serialize the WGMMAs around it.
__device__ __forceinline__ void warp_arrive(unsigned barrier, bool condition) {
  asm volatile("{ .reg .pred p;  elect.sync _|p, -1;  setp.ne.and.u32 p, %1, 0, p;"
               "@p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier), "r"(+condition)
               : "memory");
}

// Unless `condition` holds, `words` stay as they are.
template <int kBytes>
__device__ __forceinline__ void load_shared(unsigned *words, unsigned address, bool condition) {
  if constexpr (kBytes == 16) {
    asm volatile("{ .reg .pred p;  setp.ne.u32 p, %5, 0;  @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(address), "r"(+condition));
  } else if constexpr (kBytes == 8) {
    asm volatile("{ .reg .pred p;  setp.ne.u32 p, %3, 0;  @p ld.shared.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1])
                 : "r"(address), "r"(+condition));
  } else {
    asm volatile("{ .reg .pred p;  setp.ne.u32 p, %2, 0;  @p ld.shared.u16 %0, [%1]; }"
                 : "+r"(words[0])
                 : "r"(address), "r"(+condition));
  }
}

// WGMMA's descriptor of swizzled 128-byte rows, from `row` of the shared `buffer` on. The shuffle
// shows the compiler that the warp agrees on it, so offsets are added in uniform registers.
__device__ __forceinline__ unsigned long long describe_panels(const void *buffer, unsigned row) {
  constexpr unsigned long long kSwizzle128 = 1ull << 62, kEightRowsApart = 1024ull / 16 << 32;
  const unsigned address = shared_address(buffer) / 16 + row * 8;
  return kSwizzle128 | kEightRowsApart | (__shfl_sync(~0u, address, 0) & 0x3FFF);
}

__device__ __forceinline__ void prefetch_line(const void *address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The warp's number, of those that `counter` hands out.
__device__ __forceinline__ int take_next(int *counter) {
  return __shfl_sync(~0u, threadIdx.x % 32 ? 0 : atomicAdd(counter, 1), 0);
}

// Add one, after all that the warp has written.
__device__ __forceinline__ void count_done(int *counter) {
  __syncwarp();
  asm volatile("{ .reg .pred p;  elect.sync _|p, -1;  @p red.release.gpu.global.add.s32 [%0], 1; }"
               ::"l"(counter) : "memory");
}

// Afterwards this warp, and TMA on its behalf, can read what the `count` writers wrote.
__device__ __forceinline__ void await_count(const int *counter, int count, int *stalled,
                                            bool is_watched) {
  const auto is_reached = [=] {
    int seen;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return __all_sync(~0u, seen >= count);
  };
  spin(is_reached, stalled, is_watched);
  // Acquiring empties L1, so it is done once.
  asm volatile("{ .reg .b32 seen;  ld.acquire.gpu.global.s32 seen, [%0];  fence.proxy.async.global; }"
               ::"l"(counter) : "memory");
}

// A warp prefetches `count` runs of `kBytes`, one every `kClocks`, until `barrier` ends its first
// phase. If its lanes could part ways here, ptxas would use no uniform registers afterwards.
template <int kBytes, int kClocks>
__device__ __forceinline__ void prefetch_paced(const void *first, int count, unsigned barrier) {
  unsigned due = clock();
  for (int i = 0; i < count && !__any_sync(~0u, has_ended(barrier, 0));) {
    if (__any_sync(~0u, static_cast<int>(static_cast<unsigned>(clock()) - due) >= 0)) {
      asm volatile("{ .reg .pred p;  elect.sync _|p, -1;"
                   "@p cp.async.bulk.prefetch.L2.global [%0], %1; }"
                   ::"l"(static_cast<const char *>(first) + i++ * kBytes), "n"(kBytes));
      due += kClocks;
    }
  }
}

}  // namespace nvfp4
