// The few instructions of the mma kernel that TileLang cannot say.
namespace nvfp4 {

// Arrive once all the copies that this thread has begun have landed.
__device__ __forceinline__ void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace nvfp4
