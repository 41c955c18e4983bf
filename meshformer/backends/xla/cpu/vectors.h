// Vectors of floats of this CPU's SIMD width, and functions that read each type of weight into
// them.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
// Weights are read two vectors at a time.
#define PAIR (2 * LANES)

// Inlining turns the arguments for sizes and types into constants, so accumulators stay in
// registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef float Four __attribute__((vector_size(16)));
typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Type;

INLINE int64_t bytes_of(Type type) { return type == FLOAT32 ? 4 : 2; }

INLINE Floats blend(Ints mask, Floats if_set, Floats otherwise) {
  return (Floats)((mask & (Ints)if_set) | (~mask & (Ints)otherwise));
}

// Converts the float16 in the upper half of each word. XLA flushes denormal floats to zero, so
// those are converted through an integer.
INLINE Floats from_float16(Words words) {
  Ints size = (Ints)(words >> 16 & 0x7fff);
  Floats normal = (Floats)((size << 13) + ((127 - 15) << 23));
  normal = (Floats)((Ints)normal | ((size >= 0x7c00) & 0x7f800000));  // Infinity and NaN.
  Floats small = __builtin_convertvector(size, Floats) * 0x1p-24f;
  return (Floats)((Words)blend(size < 0x400, small, normal) | (words & 0x80000000));
}

// Reads two vectors of weights. For 16-bit weights, `first` gets the even ones and `second` the odd
// ones, which avoids a shuffle.
INLINE void read_pair(Type type, const char *from, Floats *first, Floats *second) {
  if (type == FLOAT32) {
    *first = ((const Floats *)from)[0], *second = ((const Floats *)from)[1];
    return;
  }
  Words words = *(const Words *)from;
  *first = type == BFLOAT16 ? (Floats)(words << 16) : from_float16(words << 16);
  *second = type == BFLOAT16 ? (Floats)(words & 0xffff0000) : from_float16(words);
}

INLINE float read_one(Type type, const char *from) {
  if (type == FLOAT32) return *(const float *)from;
  Words word = {(uint32_t) * (const uint16_t *)from << 16};
  return (type == BFLOAT16 ? (Floats)word : from_float16(word))[0];
}

INLINE float total(Floats x) {
  union {
    Floats whole;
    Four parts[LANES / 4];
  } split = {x};
  Four sum = split.parts[0];
  UNROLLED for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// The exponential of numbers up to 0, as 2^n times the Taylor series of a small remainder.
INLINE Floats exponential(Floats x) {
  Ints is_zero = x < -87.0f;
  x = blend(is_zero, (Floats){0}, x);
  Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  Floats whole = __builtin_convertvector(n, Floats);
  // ln 2 is split into two parts, so that the product with the first has no rounding error.
  Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f, sum = (Floats){0} + 1;
  UNROLLED for (int i = 7; i > 0; i--) sum = sum * rest * (1.0f / i) + 1;
  return blend(is_zero, (Floats){0}, (Floats)((Words)sum + ((Words)n << 23)));
}
