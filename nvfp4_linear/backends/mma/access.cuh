// Loads and stores whose addresses cost few instructions.
namespace nvfp4 {

// Into 32-bit words; two bytes fill one. `memcpy` would split 16 bytes into two conflicting loads.
template <int kBytes>
__device__ __forceinline__ void load_shared(void *target, unsigned address) {
  const void *source = __cvta_shared_to_generic(address);
  unsigned *words = static_cast<unsigned *>(target);
  if constexpr (kBytes == 16) {
    const uint4 four = *static_cast<const uint4 *>(source);
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
  } else if constexpr (kBytes == 8) {
    const uint2 two = *static_cast<const uint2 *>(source);
    words[0] = two.x, words[1] = two.y;
  } else {
    words[0] = *static_cast<const std::conditional_t<kBytes == 4, unsigned, unsigned short> *>(source);
  }
}

// At `moved + fixed` bytes past `base`. An `if` would become a branch around each store.
__device__ __forceinline__ void store_word(void *base, long long moved, int fixed, unsigned word,
                                           bool is_there) {
  asm volatile("{ .reg .pred p;  setp.ne.u32 p, %2, 0;  @p st.global.b32 [%0], %1; }"
               ::"l"(static_cast<char *>(base) + moved + fixed), "r"(word), "r"(+is_there));
}

}  // namespace nvfp4
