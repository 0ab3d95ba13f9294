// A HIP runtime whose one device is the CPU. A module is a kernel's source, built with builtins.h.
//
// Each lane is a fiber. A wave runs alone until it reaches a barrier, which is the worst skew that
// a chip may show. A launch fails on an access outside the tensors that were announced, on a
// misaligned one, and on an instruction that only some lanes reach. LDS starts as NaN.
#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "builtins.h"

namespace {

constexpr int kWave = 64, kMostThreads = 1024;

enum Stop { kMfma, kPermute, kFirstLane, kBarrier, kEnd };

struct Lane {
  jmp_buf resume;
  bool has_started;
  Stop stop;
  Format format;
  uint64_t a, b, result;
  Acc acc;
};

struct Range {
  const char *begin, *end;
  bool holds(const char *address, long size) const {
    return begin <= address && address + size <= end;
  }
};

struct Function {
  void (*run_lane)(void **);
  char **lds;
};

Lane lanes[kMostThreads];
alignas(64) char stacks[kMostThreads][1 << 15];
jmp_buf scheduler;
std::vector<Range> tensors;
const Function *function;
void **arguments;
unsigned workgroup, thread;
const char *fault;

void stop_at(Stop stop) {
  lanes[thread].stop = stop;
  if (!_setjmp(lanes[thread].resume)) _longjmp(scheduler, 1);
}

void fail(const char *why) {
  fault = why;
  stop_at(kEnd);
}

// setcontext makes a system call, so it only starts a fiber.
void run_until_it_stops() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(lanes[thread].has_started, true)) _longjmp(lanes[thread].resume, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&start, [] { function->run_lane(arguments), stop_at(kEnd); }, 0);
  setcontext(&start);
}

// e4m3fnuz: an exponent bias of 8, no infinity, and NaN where -0 would be.
const std::vector<float> kFnuz = [] {
  std::vector<float> values(256);
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    const float size = std::ldexp(exponent ? 8 + mantissa : mantissa, std::max(exponent, 1) - 11);
    values[byte] = byte == 0x80 ? NAN : byte > 0x80 ? -size : size;
  }
  return values;
}();

// What rounds to zero has no sign. AMD's own hip_fp8 conversions rely on that.
unsigned nearest_fnuz(float value) {
  if (std::isnan(value)) return 0x80;
  if (value < 0) return nearest_fnuz(-value) ? nearest_fnuz(-value) | 0x80 : 0;
  if (value > 240) fail("FP8 rounding overflowed");
  const int above = std::lower_bound(&kFnuz[1], &kFnuz[127], value) - &kFnuz[0];
  const float middle = (kFnuz[above - 1] + kFnuz[above]) / 2;
  return value > middle || (value == middle && above % 2 == 0) ? above : above - 1;
}

float element(Format format, uint64_t registers, int at) {
  if (format == kFp8) return kFnuz[registers >> 8 * at & 0xFF];
  const uint16_t bits = registers >> 16 * at;
  if (format == kFloat16) return std::bit_cast<_Float16>(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// The layout is that which AMD's Matrix Instruction Calculator prints for `-a gfx942 -d`, with
// E = 8 elements a lane for v_mfma_f32_16x16x32_fp8_fp8, and 4 for v_mfma_f32_16x16x16_{bf16,f16}:
//   A[i][k]   lane 16 floor(k / E) + i, element k % E
//   B[k][j]   lane 16 floor(k / E) + j, element k % E
//   D[i][j]   lane 16 floor(i / 4) + j, register i % 4
void mfma(Lane *wave) {
  const Format format = wave->format;
  const int each = format == kFp8 ? 8 : 4;
  double a[16][32], b[32][16];
  for (int k = 0; k < 4 * each; ++k) {
    for (int i = 0; i < 16; ++i) {
      a[i][k] = element(format, wave[16 * (k / each) + i].a, k % each);
      b[k][i] = element(format, wave[16 * (k / each) + i].b, k % each);
    }
  }
  for (int i = 0; i < 16; ++i) {
    double d[16] = {};
    for (int k = 0; k < 4 * each; ++k) {
      for (int j = 0; j < 16; ++j) d[j] += a[i][k] * b[k][j];
    }
    for (int j = 0; j < 16; ++j) wave[16 * (i / 4) + j].acc[i % 4] += d[j];
  }
}

// Up to the next barrier, or the end.
Stop run_wave(int number) {
  Lane *wave = lanes + number * kWave;
  while (true) {
    for (int lane = 0; lane < kWave && !fault; ++lane) {
      thread = number * kWave + lane;
      run_until_it_stops();
      if (!fault && wave[lane].stop != wave->stop) fault = "the lanes of a wave diverged";
    }
    if (fault || wave->stop >= kBarrier) return wave->stop;
    if (wave->stop == kMfma) mfma(wave);
    for (int lane = 0; lane < kWave && wave->stop != kMfma; ++lane) {
      wave[lane].result = wave[wave->stop == kPermute ? wave[lane].b / 4 % kWave : 0].a;
    }
  }
}

void run_workgroup(int waves) {
  std::fill(function->lds[0], function->lds[1], 0xFF);
  for (Lane &lane : lanes) lane.has_started = false;
  for (int ended = 0; !fault && !ended;) {
    for (int wave = 0; wave < waves; ++wave) {  // forwards and backwards, in turns
      ended += run_wave(workgroup % 2 ? waves - 1 - wave : wave) == kEnd;
    }
    if (!fault && ended % waves) fault = "only some waves reached a barrier";
  }
}

void check_access(const char *address, long size) {
  if (Range{stacks[thread], std::end(stacks[thread])}.holds(address, size)) return;
  const auto holds = [&](const Range &range) { return range.holds(address, size); };
  if (!holds({function->lds[0], function->lds[1]}) && std::ranges::none_of(tensors, holds)) {
    fail("an access was out of bounds");
  }
  if (reinterpret_cast<uintptr_t>(address) % size) fail("an access was misaligned");
}

int exchange_in_wave(Stop stop, int value, int address) {
  lanes[thread].a = value, lanes[thread].b = address;
  stop_at(stop);
  return lanes[thread].result;
}

}  // namespace

extern "C" {

bool runs_only_the_last_workgroup;

void announce(const char *begin, long size) { tensors.push_back({begin, begin + size}); }

// g++ calls these before every access of a kernel that is built with -fsanitize=kernel-address.
#define CHECKS(size)                                                                 \
  void __asan_load##size##_noabort(const char *address) { check_access(address, size); } \
  void __asan_store##size##_noabort(const char *address) { check_access(address, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)

unsigned __builtin_amdgcn_workitem_id_x() { return thread; }
unsigned __builtin_amdgcn_workgroup_id_x() { return workgroup; }
void __builtin_amdgcn_s_barrier() { stop_at(kBarrier); }
int __builtin_amdgcn_readfirstlane(int value) { return exchange_in_wave(kFirstLane, value, 0); }

int __builtin_amdgcn_ds_bpermute(int address, int value) {
  return exchange_in_wave(kPermute, value, address);
}

unsigned __builtin_amdgcn_perm(unsigned src0, unsigned src1, unsigned selectors) {
  if (selectors & 0xF8F8F8F8) fail("v_perm_b32 was given a selector above 7");
  const uint64_t bytes = uint64_t{src0} << 32 | src1;
  unsigned result = 0;
  for (int at = 0; at < 32; at += 8) result |= (bytes >> 8 * (selectors >> at & 7) & 0xFF) << at;
  return result;
}

int __builtin_amdgcn_cvt_pk_fp8_f32(float src0, float src1, int old, bool high_half) {
  const unsigned pair = nearest_fnuz(src0) | nearest_fnuz(src1) << 8;
  return high_half ? (old & 0xFFFF) | pair << 16 : (old & 0xFFFF0000) | pair;
}

Acc simulate_mfma(Format format, long a, long b, Acc c) {
  Lane &lane = lanes[thread];
  lane.format = format, lane.a = a, lane.b = b, lane.acc = c;
  stop_at(kMfma);
  return lane.acc;
}

const char *hipGetErrorString(int) { return fault; }
int hipGetLastError() { return 0; }

int hipModuleLoad(void **module, const char *path) {
  *module = dlopen(path, RTLD_NOW);
  fault = *module ? nullptr : dlerror();
  return fault != nullptr;
}

int hipModuleGetFunction(Function **found, void *module, const char *name) {
  *found = new Function{reinterpret_cast<void (*)(void **)>(dlsym(module, "run_lane")),
                        static_cast<char **>(dlsym(module, "lds_bounds"))};
  fault = dlsym(module, name) ? nullptr : "named symbol not found";
  return fault != nullptr;
}

int hipModuleLaunchKernel(Function *launched, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                          void *stream, void **parameters, void **extra) {
  const bool is_plain = grid_y * grid_z * block_y * block_z == 1 && !lds_bytes && !extra;
  const bool is_valid = is_plain && grid_x && block_x % kWave == 0 && block_x <= kMostThreads;
  function = launched, arguments = parameters;
  fault = is_valid ? nullptr : "invalid configuration argument";
  workgroup = runs_only_the_last_workgroup ? grid_x - 1 : 0;
  for (; workgroup < grid_x && !fault; ++workgroup) run_workgroup(block_x / kWave);
  tensors.clear();
  return fault != nullptr;
}
}
