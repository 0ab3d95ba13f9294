// Division by one number many times: two instructions each, where `/` takes about ten.
//
// The inverse is held as two floats, so a quotient is good to about 46 bits before it is rounded.
// The tests show that for the quantizer's operands, that gives the codes and scales that `/` does.
namespace nvfp4 {

// What 1 / `divisor` is more than `inverse`, which is within a few last places of it.
__device__ __forceinline__ float rest_of_inverse(float divisor, float inverse) {
  return fmaf(-inverse, divisor, 1.0f) * inverse;
}

__device__ __forceinline__ float divide(float value, float inverse, float rest) {
  return fmaf(value, inverse, value * rest);
}

}  // namespace nvfp4
