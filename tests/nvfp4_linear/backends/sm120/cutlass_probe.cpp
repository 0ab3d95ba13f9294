// One block-scaled MMA on the CPU, twice. Reads a_pair and b_lane, then each lane's a0..a3,
// a_scales, b0, b1 and b_scales. Prints each lane's four sums: first as CUTLASS's layouts and types
// define them, then by our twin, with a thread for each lane.
#include <barrier>
#include <cmath>
#include <cute/atom/mma_traits_sm120.hpp>
#include <cute/tensor.hpp>
#include <iostream>
#include <thread>
#include <vector>

using namespace cute;
using Traits = MMA_Traits<
    SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>>;

struct Lane {
  unsigned a[4], a_scales, b[2], b_scales;
  float sums[4];
} lanes[32];

thread_local struct { int x; } this_lane;
std::barrier warp(32);

unsigned shuffle(unsigned, unsigned value, int source) {
  static unsigned values[32];
  values[this_lane.x] = value;
  warp.arrive_and_wait();
  value = values[source];
  warp.arrive_and_wait();
  return value;
}

#undef __device__
#undef __forceinline__
#undef __noinline__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shfl_sync shuffle
#define threadIdx this_lane
#include "twin.cuh"

// Multiply each element of a matrix by what the registers that `get` gives say of it. Lanes that
// CUTLASS has hold the same scale must agree, whichever of them the hardware reads.
template <typename Number, typename Layout, typename Get>
void apply(std::vector<double> &matrix, int bits, int repeats, Get get) {
  std::vector<double> factors(matrix.size(), NAN);
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < size<1>(Layout{}); ++value) {
      const int bit = value / repeats * bits;
      const float factor = Number::bitcast(get(lanes[lane])[bit / 32] >> bit % 32 & (1 << bits) - 1);
      double &seen = factors[Layout{}(lane, value)];
      if (!std::isnan(seen) && seen != factor) std::exit(2);
      seen = factor;
    }
  }
  for (size_t i = 0; i < matrix.size(); ++i) matrix[i] *= factors[i];
}

// CUTLASS gives every lane of a quad the scales that the instruction's selectors pick from one.
Lane &selected(Lane &l, int t) { return lanes[(&l - lanes) / 4 * 4 + t]; }

int main() {
  static short a_pair, b_lane;
  std::cin >> a_pair >> b_lane;
  for (Lane &l : lanes) {
    std::cin >> l.a[0] >> l.a[1] >> l.a[2] >> l.a[3] >> l.a_scales >> l.b[0] >> l.b[1] >> l.b_scales;
  }
  std::cout.precision(17);

  std::vector<double> a(16 * 64, 1), b(8 * 64, 1);  // column-major
  apply<float_e2m1_t, Traits::ALayout>(a, 4, 1, [](Lane &l) { return l.a; });
  apply<float_e2m1_t, Traits::BLayout>(b, 4, 1, [](Lane &l) { return l.b; });
  const auto a_scales = [](Lane &l) { return &selected(l, 2 * a_pair + (&l - lanes) % 2).a_scales; };
  const auto b_scales = [](Lane &l) { return &selected(l, b_lane).b_scales; };
  apply<float_ue4m3_t, Traits::SFALayout>(a, 8, 16, a_scales);
  apply<float_ue4m3_t, Traits::SFBLayout>(b, 8, 16, b_scales);
  for (int i = 0; i < 32 * 4; ++i) {
    const int at = Traits::CLayout{}(i / 4, i % 4);
    double sum = 0;
    for (int k = 0; k < 64; ++k) sum += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
    std::cout << sum << '\n';
  }

  std::vector<std::thread> threads;
  for (int lane = 0; lane < 32; ++lane) {
    threads.emplace_back([lane] {
      Lane &l = lanes[this_lane.x = lane];
      nvfp4::block_scaled_mma(l.sums, l.a[0], l.a[1], l.a[2], l.a[3], l.a_scales, a_pair, l.b[0],
                              l.b[1], l.b_scales, b_lane);
    });
  }
  for (std::thread &thread : threads) thread.join();
  for (int i = 0; i < 32 * 4; ++i) std::cout << lanes[i / 4].sums[i % 4] << '\n';
}
