// Counters by which a warp hands what it has written in global memory to another SM's TMA.
namespace nvfp4 {

__device__ __forceinline__ void count_up(int *counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void await_count(const int *counter, int count, int *stalled,
                                            bool is_watched) {
  const auto is_reached = [=] {
    int seen;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen == count;
  };
  spin(is_reached, stalled, is_watched);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace nvfp4
