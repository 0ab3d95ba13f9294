// The few instructions of the mma kernel that TileLang cannot say.
namespace nvfp4 {

// Begin to copy 16 bytes to shared memory from `moved + fixed` bytes past `base`, or to write zeros.
// Given apart, the base is worked out once for a work tile, and `fixed` costs no instruction.
__device__ __forceinline__ void copy_chunk(unsigned target, long long base, long long moved,
                                           int fixed, bool is_there) {
  asm volatile("{ .reg .pred p;  setp.eq.u32 p, %2, 0;  cp.async.cg.shared.global [%0], [%1], 16, p; }"
               ::"r"(target), "l"(base + moved + fixed), "r"(+is_there));
}

// Arrive once all the copies that this thread has begun have landed. The shuffle shows the
// compiler that the warp agrees on the barrier, where it would loop over the lanes.
__device__ __forceinline__ void arrive_after_copies(unsigned barrier) {
  barrier = __shfl_sync(~0u, barrier, 0);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all but the last `kInFlight` committed groups have landed; with 0, uncommitted copies too.
template <int kInFlight>
__device__ __forceinline__ void await_copies() {
  if constexpr (kInFlight == 0) commit_copies();
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

}  // namespace nvfp4
