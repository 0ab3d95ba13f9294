// What clang gives a kernel on gfx942, for g++ on a CPU. simulator.cpp does the work.
#include <utility>

using Acc = float __attribute__((vector_size(16)));
enum Format { kFp8, kBfloat16, kFloat16 };

extern "C" {
unsigned __builtin_amdgcn_workitem_id_x();
unsigned __builtin_amdgcn_workgroup_id_x();
void __builtin_amdgcn_s_barrier();
int __builtin_amdgcn_ds_bpermute(int address, int value);
int __builtin_amdgcn_readfirstlane(int value);
unsigned __builtin_amdgcn_perm(unsigned src0, unsigned src1, unsigned selectors);
int __builtin_amdgcn_cvt_pk_fp8_f32(float src0, float src1, int old, bool high_half);
Acc simulate_mfma(Format format, long a, long b, Acc c);
}

#ifdef KERNEL
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ alignas(16) static __attribute__((section("lds")))
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(mask)

#define MFMA(name, format)                                                                    \
  template <typename Operand>                                                                 \
  Acc name(Operand a, Operand b, Acc c, int, int, int) {                                    \
    return simulate_mfma(format, __builtin_bit_cast(long, a), __builtin_bit_cast(long, b), c); \
  }
MFMA(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8, kFp8)
MFMA(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, kBfloat16)
MFMA(__builtin_amdgcn_mfma_f32_16x16x16f16, kFloat16)

#include SOURCE

template <typename... Types, std::size_t... At>
[[gnu::no_sanitize_address]] void unpack(void (*kernel)(Types...), void **arguments,
                                         std::index_sequence<At...>) {
  kernel(*static_cast<Types *>(arguments[At])...);
}

template <typename... Types>
void unpack(void (*kernel)(Types...), void **arguments) {
  unpack(kernel, arguments, std::index_sequence_for<Types...>());
}

extern "C" {
void run_lane(void **arguments) { unpack(KERNEL, arguments); }

extern char __start_lds[] __attribute__((weak, visibility("hidden")));
extern char __stop_lds[] __attribute__((weak, visibility("hidden")));
char *lds_bounds[] = {__start_lds, __stop_lds};
}
#endif
