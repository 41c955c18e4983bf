// Products of float32 rows with a matrix or its transpose. The matrix is read in place.
//
// Each result adds its terms in one fixed order, so it depends neither on the other rows nor on
// the number of threads.
#include "vectors.h"

typedef struct {
  Type type;
  const char *data;
  // The bytes from one row to the next, and from one of several matrices to the next.
  int64_t stride, group_stride;
} Matrix;

// The number of matrix rows in a block. All `count` rows of x use one block while the next is
// prefetched. With few rows of x, memory is the bottleneck, and it is fastest with few streams.
static int64_t block_for(int count) { return count <= 2 ? 8 : count <= 20 ? 16 : 32; }

INLINE void add_tile(Type type, int rows, int pairs, const float *const *x, float *const *y,
                     const char *w, int64_t stride, int64_t first, int64_t last, int64_t column) {
  Floats sums[6][4];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2 * pairs; v++) sums[r][v] = ((Floats *)(y[r] + column))[v];
  w += first * stride + column * bytes_of(type);
  for (int64_t k = first; k < last; k++, w += stride) {
    UNROLLED for (int p = 0; p < pairs; p++) {
      const char *from = w + p * PAIR * bytes_of(type);
      Floats a, b;
      if (p * PAIR * bytes_of(type) % 64 == 0) __builtin_prefetch(from + (last - first) * stride, 0, 2);
      read_pair(type, from, &a, &b);
      UNROLLED for (int r = 0; r < rows; r++) {
        sums[r][2 * p] += x[r][k] * a;
        sums[r][2 * p + 1] += x[r][k] * b;
      }
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2 * pairs; v++) ((Floats *)(y[r] + column))[v] = sums[r][v];
}

INLINE void add_rows(Type type, int rows, const float *const *x, float *const *y, Matrix w,
                     int64_t first, int64_t last, int64_t width) {
  int64_t column = 0;
  for (; rows <= 2 && column + 2 * PAIR <= width; column += 2 * PAIR)
    add_tile(type, rows, 2, x, y, w.data, w.stride, first, last, column);
  for (; column + PAIR <= width; column += PAIR)
    add_tile(type, rows, 1, x, y, w.data, w.stride, first, last, column);
}

INLINE void dot_tile(Type type, int rows, int columns, const float *const *x, float *const *y,
                     Matrix w, int64_t groups, int64_t depth, int64_t column, int64_t ahead) {
  Floats sums[6][4] = {{{0}}};
  for (int64_t group = 0; group < groups; group++) {
    const char *from = w.data + group * w.group_stride + column * w.stride;
    for (int64_t k = group * depth; k + PAIR <= (group + 1) * depth; k += PAIR) {
      Floats a[4], b[4];
      UNROLLED for (int c = 0; c < columns; c++) {
        __builtin_prefetch(from + (c + ahead) * w.stride, 0, 2);
        read_pair(type, from + c * w.stride, &a[c], &b[c]);
      }
      UNROLLED for (int r = 0; r < rows; r++) {
        Floats first = ((const Floats *)(x[r] + k))[0], second = ((const Floats *)(x[r] + k))[1];
        UNROLLED for (int c = 0; c < columns; c++) {
          sums[r][c] += first * a[c];
          sums[r][c] += second * b[c];
        }
      }
      from += PAIR * bytes_of(type);
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int c = 0; c < columns; c++) y[r][column + c] = total(sums[r][c]);
}

INLINE void dot_rows(Type type, int rows, const float *const *x, float *const *y, Matrix w,
                     int64_t groups, int64_t depth, int64_t first, int64_t last) {
  const int columns = rows <= 2 ? 4 : 2, ahead = last - first;
  for (; first + columns <= last; first += columns)
    dot_tile(type, rows, columns, x, y, w, groups, depth, first, ahead);
  for (; first < last; first++)
    dot_tile(type, rows, 1, x, y, w, groups, depth, first, ahead);
}

// Calls `function` with the type and the number of rows as constants.
#define WITH_ROWS(function, type, rows, ...)                \
  switch (rows) {                                           \
    case 1: function(type, 1, __VA_ARGS__); break;          \
    case 2: function(type, 2, __VA_ARGS__); break;          \
    case 3: function(type, 3, __VA_ARGS__); break;          \
    case 4: function(type, 4, __VA_ARGS__); break;          \
    case 5: function(type, 5, __VA_ARGS__); break;          \
    default: function(type, 6, __VA_ARGS__);                \
  }
#define WITH_CONSTANTS(function, type, ...)                               \
  switch (type) {                                                         \
    case FLOAT32: WITH_ROWS(function, FLOAT32, __VA_ARGS__); break;       \
    case BFLOAT16: WITH_ROWS(function, BFLOAT16, __VA_ARGS__); break;     \
    case FLOAT16: WITH_ROWS(function, FLOAT16, __VA_ARGS__);              \
  }

// The number of rows in the next tile, chosen so that the remaining tiles are about equal. The
// accumulators of `most` rows fill the 16 vector registers of AVX2.
static int tile_rows(int remaining, int most) {
  int tiles = (remaining + most - 1) / most;
  return (remaining + tiles - 1) / tiles;
}

// y[r][n] += the sum over k of x[r][k] * w[k][n]. For weights of 16 bits, each whole pair of
// vectors of y holds its even columns first, until `interleave` is called.
static void add_product(int count, const float *const *x, float *const *y, Matrix w,
                        int64_t depth, int64_t width) {
  for (int64_t k = 0, block = block_for(count); k < depth; k += block)
    for (int r = 0, rows; r < count; r += rows) {
      rows = tile_rows(count - r, 6);
      WITH_CONSTANTS(add_rows, w.type, rows, x + r, y + r, w, k, MIN(k + block, depth), width);
    }
  for (int64_t n = width / PAIR * PAIR; n < width; n++)
    for (int64_t k = 0; k < depth; k++) {
      float weight = read_one(w.type, w.data + k * w.stride + n * bytes_of(w.type));
      for (int r = 0; r < count; r++) y[r][n] += x[r][k] * weight;
    }
}

// y[r][n] = the sum over g and k of x[r][g * depth + k] * w[g][n][k]. For weights of 16 bits,
// `deinterleave` must have been called on each group's part of x.
static void dot_product(int count, const float *const *x, float *const *y, Matrix w,
                        int64_t groups, int64_t depth, int64_t width) {
  for (int64_t n = 0, block = block_for(count); n < width; n += block)
    for (int r = 0, rows; r < count; r += rows) {
      rows = tile_rows(count - r, 5);
      int64_t last = MIN(n + block, width);
      WITH_CONSTANTS(dot_rows, w.type, rows, x + r, y + r, w, groups, depth, n, last);
    }
  for (int64_t group = 0; group < groups; group++)
    for (int64_t k = depth / PAIR * PAIR; k < depth; k++)
      for (int64_t n = 0; n < width; n++) {
        const char *row = w.data + group * w.group_stride + n * w.stride;
        float weight = read_one(w.type, row + k * bytes_of(w.type));
        for (int r = 0; r < count; r++) y[r][n] += x[r][group * depth + k] * weight;
      }
}

static void interleave(float *y, int64_t width) {
  for (float pair[PAIR]; width >= PAIR; y += PAIR, width -= PAIR) {
    memcpy(pair, y, sizeof pair);
    for (int i = 0; i < LANES; i++) y[2 * i] = pair[i], y[2 * i + 1] = pair[LANES + i];
  }
}

static void deinterleave(float *x, int64_t width) {
  for (float pair[PAIR]; width >= PAIR; x += PAIR, width -= PAIR) {
    memcpy(pair, x, sizeof pair);
    for (int i = 0; i < LANES; i++) x[i] = pair[2 * i], x[LANES + i] = pair[2 * i + 1];
  }
}
