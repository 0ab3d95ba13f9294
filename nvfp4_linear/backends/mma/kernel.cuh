// The few instructions of the mma kernel that TileLang cannot say.
namespace nvfp4 {

// Arrive once all the copies that this thread has begun have landed.
__device__ __forceinline__ void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Of `low` and `high`, the bytes that the nibbles of `selector` number. Adding 8 to a nibble gives
// copies of that byte's top bit.
__device__ __forceinline__ unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

}  // namespace nvfp4
