// Loads by a 32-bit shared-memory address, which a kernel can keep in a register.
namespace nvfp4 {

// The shuffle makes the compiler keep it, where it would work it out again in every K tile.
__device__ __forceinline__ unsigned lane_address(const void *pointer) {
  return __shfl_sync(~0u, shared_address(pointer), threadIdx.x % 32);
}

template <int kWords>
__device__ __forceinline__ void load_shared(void *words, unsigned address) {
  const void *source = __builtin_assume_aligned(__cvta_shared_to_generic(address), 4 * kWords);
  memcpy(words, source, 4 * kWords);
}

}  // namespace nvfp4
