// Enough of CUDA to run the generated source of the mma kernels on a CPU, a coroutine for a thread.
//
// It stands in for the preludes, from the PTX manual. Blocks run one after another, and warps take
// turns at random. A copy spoils its target at once, and lands only when it is waited for.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes)
#define __shared__ static

using std::bit_cast;
using uchar = unsigned char;
using uint = unsigned;
struct uint2 { uint x, y; };
struct uint4 { uint x, y, z, w; };
struct float4 { float x, y, z, w; };
auto min(auto a, auto b) { return a < b ? a : b; }
auto max(auto a, auto b) { return a < b ? b : a; }

using half_t = _Float16;
struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  bfloat16_t(float value) {
    const uint wide = bit_cast<uint>(value);
    bits = value != value ? 0x7FFF : wide + 0x7FFF + (wide >> 16 & 1) >> 16;
  }
  operator float() const { return bit_cast<float>(uint(bits) << 16); }
};
struct __half2 { half_t x, y; };
struct __nv_bfloat162 { bfloat16_t x, y; };

struct { uint x; } threadIdx, blockIdx, blockDim;
static uchar shared[128 << 10];

namespace cpu {

ucontext_t scheduler, threads[512];
int running, has_strayed;
std::vector<std::pair<const char *, const char *>> tensors;

void yield() { swapcontext(&threads[threadIdx.x], &scheduler); }

// Whether `bytes` at `pointer` are aligned, and lie in one of the kernel's arguments.
bool check(const void *pointer, int bytes) {
  const char *at = static_cast<const char *>(pointer);
  const auto holds = [=](auto tensor) { return tensor.first <= at && at + bytes <= tensor.second; };
  const bool is_sound = uintptr_t(at) % bytes == 0 && std::ranges::any_of(tensors, holds);
  has_strayed |= !is_sound;
  return is_sound;
}

struct Meeting {
  int arrived, round;
  void attend(int count) {
    const int mine = round;
    if (++arrived == count) arrived = 0, ++round;
    while (round == mine) yield();
  }
} warps[16], barriers[2];

// Every lane's `value`, until the warp's next exchange but one.
template <typename T>
const T *exchange(T value) {
  static T values[16][2][32];
  const int warp = threadIdx.x / 32;
  T *all = values[warp][warps[warp].round % 2];
  all[threadIdx.x % 32] = value;
  warps[warp].attend(32);
  return all;
}

// Whether the block ended, and touched nothing that it should not have.
bool run_block(int count, std::function<void()> kernel) {
  static char stacks[512][32 << 10];
  static std::function<void()> body;
  body = kernel, running = blockDim.x = count;
  memset(shared, 0xFF, sizeof shared);
  for (int i = 0; i < count; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    makecontext(&threads[i], [] { for (body(), --running;;) yield(); }, 0);
  }
  for (int turns = 0; running && turns < 1 << 14; ++turns) {
    const uint first = rand() % (count / 32) * 32;
    for (int step = 0, steps = 32 << rand() % 6; step < steps; ++step) {
      threadIdx.x = first + step % 32;
      swapcontext(&scheduler, &threads[threadIdx.x]);
    }
  }
  return !running && !has_strayed;
}

float from_e4m3(uchar byte) {
  const float value = bit_cast<half_t>(uint16_t((byte & 128) << 8 | (byte & 127) << 7));
  return (byte & 127) == 127 ? NAN : value * 256;
}

uint to_e4m3(float value) {
  if (value != value) return 127;
  const float size = min(fabsf(value), 448.0f);
  const int exponent = max(ilogbf(size), -6);
  return 8 * (exponent + 6) + int(rintf(ldexpf(size, 3 - exponent))) | std::signbit(value) << 7;
}

}  // namespace cpu

extern "C" void announce(const char *tensor, long bytes) {
  cpu::tensors.push_back({tensor, tensor + bytes});
}
extern "C" void forget() { cpu::tensors.clear(); }

void __syncwarp() { cpu::exchange(0); }
void __syncthreads() { cpu::barriers[0].attend(blockDim.x); }
int __shfl_sync(uint, int value, int lane, int = 32) { return cpu::exchange(value)[lane]; }
int __shfl_xor_sync(uint, int value, int mask, int) {
  return cpu::exchange(value)[threadIdx.x % 32 ^ mask];
}
uint __dp2a_lo(uint halves, uint bytes, uint sum) {
  return sum + (halves & 0xFFFF) * (bytes & 0xFF) + (halves >> 16) * (bytes >> 8 & 0xFF);
}
float __fdividef(float a, float b) { return a / b; }
void cudaGridDependencySynchronize() {}
void cudaTriggerProgrammaticLaunchCompletion() {}
int __ldcg(const int *pointer) { return *pointer; }

namespace tl {

enum class DataType { kBFloat16, kFloat16, kFloat8_e4m3, kFloat32 };

template <DataType kType>
float element(const uint *word, int i) {
  if (kType == DataType::kFloat8_e4m3) return cpu::from_e4m3(*word >> 8 * i);
  if (kType == DataType::kFloat16) return reinterpret_cast<const half_t *>(word)[i];
  return reinterpret_cast<const bfloat16_t *>(word)[i];
}

// Lane 4g + t has rows g and g + 8 of A in its even and its odd words, and column g of B.
template <DataType kType, DataType, DataType, int, int, int kColumns, bool, bool>
void mma_sync(float *acc, const uint *a, const uint *b) {
  constexpr int kInWord = kColumns / 8;
  struct Operands { float a[4][kInWord], b[2][kInWord]; } own;
  for (int i = 0; i < kInWord; ++i) {
    for (int word = 0; word < 4; ++word) own.a[word][i] = element<kType>(a + word, i);
    for (int word = 0; word < 2; ++word) own.b[word][i] = element<kType>(b + word, i);
  }
  const Operands *lanes = cpu::exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int out = 0; out < 4; ++out) {
    for (int k = 0; k < kColumns; ++k) {
      const int half = k / (kColumns / 2), holder = k / kInWord % 4, i = k % kInWord;
      const Operands &row = lanes[4 * g + holder], &column = lanes[4 * (2 * t + out % 2) + holder];
      acc[out] += row.a[2 * half + out / 2][i] * column.b[half][i];
    }
  }
}

void __sync_thread_partial(int barrier, int count) { cpu::barriers[barrier].attend(count); }

uint4 load_global_128_conditional(const void *source, bool is_there) {
  return is_there && cpu::check(source, 16) ? *static_cast<const uint4 *>(source) : uint4{};
}
void store_global_64_conditional(void *target, uint2 words, bool is_there) {
  if (is_there && cpu::check(target, 8)) *static_cast<uint2 *>(target) = words;
}

}  // namespace tl

namespace nvfp4 {

int shared_address(const void *pointer) { return static_cast<const uchar *>(pointer) - shared; }
int warp_address(const void *pointer) { return shared_address(pointer); }
auto kept(auto value) { return __syncwarp(), value; }
int thread_anew() { return threadIdx.x; }
int divide(int a, int b) { return a / b; }

template <typename Pair>
uint narrow(float low, float high) {
  using Half = decltype(Pair::x);
  return bit_cast<uint>(Pair{Half(low), Half(high)});
}

template <typename Pair>
float widen(uint pair, bool high) {
  return high ? bit_cast<Pair>(pair).y : bit_cast<Pair>(pair).x;
}

// Magnitudes, NaN among them, sort as their bits do.
template <typename Pair>
uint amax_pair(uint a, uint b) {
  return max(a & 0x7FFF, b & 0x7FFF) | max(a & 0x7FFF0000, b & 0x7FFF0000);
}

template <typename Pair>
uint scale_pair(uint pair, uint scales, bool high) {
  const Pair values = bit_cast<Pair>(pair), both = bit_cast<Pair>(scales);
  const float scale = high ? both.y : both.x;
  return narrow<Pair>(float(values.x) * scale, float(values.y) * scale);
}

template <bool kHasOtherBits>
uint bfloat16_scales(uint bytes) {
  const auto raised = bit_cast<__nv_bfloat162>(bytes + 0x70007000);
  return narrow<__nv_bfloat162>(raised.x - 0x1p97f, raised.y - 0x1p97f);
}

uint pick_bytes(uint low, uint high, uint selector) {
  uint picked = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t(high) << 32 | low) >> (selector & 7) * 8;
    picked |= uchar(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return picked;
}

uint to_e4m3(float a, float b, float c, float d) {
  return cpu::to_e4m3(a) | cpu::to_e4m3(b) << 8 | cpu::to_e4m3(c) << 16 | cpu::to_e4m3(d) << 24;
}
uint e4m3_to_halves(uint16_t bytes) {
  return narrow<__half2>(cpu::from_e4m3(bytes), cpu::from_e4m3(bytes >> 8));
}
uint halves_to_e4m3(uint low, uint high) {
  const __half2 a = bit_cast<__half2>(low), b = bit_cast<__half2>(high);
  return to_e4m3(a.x, a.y, b.x, b.y);
}

template <int kBytes>
void load_shared(void *words, int address) {
  cpu::has_strayed |= address % kBytes;
  memset(words, 0, 4), memcpy(words, shared + address, kBytes);
}

struct Copy { int target, group; uint4 words; };
struct { std::vector<Copy> in_flight; int committed; } copies[512];

void copy_chunk(int target, long base, long moved, int fixed, bool is_there) {
  const char *source = reinterpret_cast<const char *>(base + moved + fixed);
  cpu::has_strayed |= target % 16;
  memset(shared + target, 0xFF, 16);
  auto &[in_flight, group] = copies[threadIdx.x];
  in_flight.push_back({target, group, tl::load_global_128_conditional(source, is_there)});
}
void commit_copies() { ++copies[threadIdx.x].committed; }

template <int kInFlight>
void await_copies() {
  if (kInFlight == 0) commit_copies();
  std::erase_if(copies[threadIdx.x].in_flight, [](const Copy &copy) {
    const bool lands = copy.group < copies[threadIdx.x].committed - kInFlight;
    if (lands) memcpy(shared + copy.target, &copy.words, 16);
    return lands;
  });
}

void store_word(void *base, long moved, int fixed, uint word, bool is_there) {
  char *target = static_cast<char *>(base) + moved + fixed;
  if (is_there && cpu::check(target, 4)) memcpy(target, &word, 4);
}

struct Barrier { int16_t expected, pending, phase; };
Barrier &barrier_at(int address) { return *reinterpret_cast<Barrier *>(shared + address); }

template <int kCount>
void init_barriers(int first, int16_t arrivals) {
  for (int i = 0; i < kCount; ++i) barrier_at(first + 8 * i) = {arrivals, arrivals, 0};
}
void arrive(int address) {
  Barrier &barrier = barrier_at(address);
  if (!--barrier.pending) barrier.pending = barrier.expected, barrier.phase ^= 1;
}
void arrive_after_copies(int address) { await_copies<0>(), arrive(address); }
bool has_ended(int address, int phase) { return barrier_at(address).phase != phase; }
void await_phase(int address, int phase, int *, bool) {
  while (!has_ended(address, phase)) cpu::yield();
}

// An owner's peers are blocks that have ended, so what they send must be there already.
constexpr int kRaised = 0x7FC01234;
void raise_flag(void *flag) { *static_cast<int *>(flag) = kRaised; }
void take_flag(void *flag, int *, bool) { cpu::has_strayed |= *static_cast<int *>(flag) != kRaised; }
void post_pair(float *slot, float a, float b) { slot[0] = a, slot[1] = b, raise_flag(slot + 2); }

template <int kPairs, int kPeers>
void add_pairs(float *acc, float *first, int peer_stride, int count, int *, bool) {
  for (int i = 0; i < min(count, kPeers) * kPairs; ++i) {
    float *slot = first + i / kPairs * peer_stride + i % kPairs * 32 * 4;
    take_flag(slot + 2, nullptr, false);
    acc[i % kPairs * 2] += slot[0], acc[i % kPairs * 2 + 1] += slot[1];
  }
}

}  // namespace nvfp4
