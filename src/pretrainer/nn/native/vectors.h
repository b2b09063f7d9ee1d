/* What the kernels share: tensors, vectors of any width, and the tile of a matmul.
 *
 * A library is built for one type of Value, fp32 or bf16, and always computes in fp32. No result
 * depends on the number of threads. Each kernel returns 0, or 1 if memory ran out.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type) __attribute__((vector_size(sizeof(type) * LANES)))

typedef int64_t Size;
typedef struct {
    void *data;
    Size size[4], stride[4];
} Tensor;
typedef float Floats VECTOR(float);
typedef Floats Unaligned __attribute__((aligned(4)));
typedef int32_t Ints VECTOR(int32_t);
typedef uint32_t Bits VECTOR(uint32_t);

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size parts(Size whole, Size part) { return (whole + part - 1) / part; }
INLINE float *scratch(Size floats) { return aligned_alloc(64, parts(floats, 16) * 64); }
/* Waking the other threads costs more than they would save on few entries. */
INLINE int worth(int threads, Size entries) { return entries < 16384 ? 1 : threads; }

INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }
INLINE Ints lanes(void) {
    Ints counting;
    memcpy(&counting, (int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, sizeof counting);
    return counting;
}
INLINE Ints first_lanes(Size count) { return lanes() < (int32_t)least(count, LANES); }

INLINE float sum(Floats x) {
    typedef float Four __attribute__((vector_size(16)));
    Four fours[LANES / 4];
    memcpy(fours, &x, sizeof x);
#pragma GCC unroll 4
    for (int i = 1; i < LANES / 4; i++) fours[0] += fours[i];
    return (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
}

/* Within 2e-7 of e^x, but 0 below e^-60, so that no later matmul slows down on subnormals. */
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f + 127; /* adding it leaves an exponent in the lowest bits */
    Floats power = x * 1.44269504f, rounded = power + rounder, f = power - (rounded - rounder);
    Floats near = 0.0555073374f + f * (0.00967151265f + f * 0.00132647271f);
    near = 1 + f * (0.693146978f + f * (0.240222421f + f * near));
    return where(x < -60, all(0), near * (Floats)((Bits)rounded << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(where(x < -60, all(60), -x))); }

/* Loads and stores take the number of remaining entries. Lanes past the end read as 0. */
static __attribute__((noinline, cold, unused)) Floats some_floats(const float *from, Size left) {
    Floats x = {0};
    memcpy(&x, from, left * sizeof(float));
    return x;
}
static __attribute__((noinline, cold, unused)) void put_some(float *to, Floats x, Size left) {
    memcpy(to, &x, left * sizeof(float));
}
INLINE Floats get(const float *from, Size left) {
    if (left >= LANES) return *(const Unaligned *)from;
    return some_floats(from, left);
}
INLINE void put(float *to, Floats x, Size left) {
    if (left >= LANES) *(Unaligned *)to = x;
    else put_some(to, x, left);
}

#if BF16
typedef uint16_t Value;
typedef Value Values VECTOR(Value);
INLINE Floats load(const Value *from, Size left) {
    Values x = {0};
    if (__builtin_expect(left >= LANES, 1)) memcpy(&x, from, sizeof x);
    else memcpy(&x, from, left * sizeof(Value));
    return (Floats)(__builtin_convertvector(x, Bits) << 16);
}
INLINE void store(Value *to, Floats x, Size left) {
    Bits to_even = (Bits)x + 0x7fff + ((Bits)x >> 16 & 1);
    Values rounded = __builtin_convertvector(to_even >> 16, Values);
    if (__builtin_expect(left >= LANES, 1)) memcpy(to, &rounded, sizeof rounded);
    else memcpy(to, &rounded, left * sizeof(Value));
}
#else
typedef float Value;
#define load get
#define store put
#endif

INLINE Value *row_of(const Tensor *matrix, Size row) {
    return (Value *)matrix->data + row * matrix->stride[0];
}

/* Lines are a left factor's rows or a right one's columns. */
typedef struct {
    const float *data;
    Size line_stride, depth_stride;
} Factor;

INLINE Factor from(Factor factor, Size line, Size depth) {
    factor.data += line * factor.line_stride + depth * factor.depth_stride;
    return factor;
}

enum { TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES }; /* 12 sums and 3 operands fill AVX2's registers */

/* Write or add `rows` x TILE_COLUMNS of a matmul. The right factor's lines are adjacent. */
INLINE void tile(float *out, Size stride, Factor left, Factor right, const int rows, Size depth, int add) {
    Floats sums[TILE_ROWS][2];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = all(0);
#pragma GCC unroll 4
    for (Size d = 0; d < depth; d++, left = from(left, 0, 1), right = from(right, 0, 1)) {
        Floats first = get(right.data, LANES), second = get(right.data + LANES, LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            Floats value = all(*from(left, row, 0).data);
            sums[row][0] += value * first;
            sums[row][1] += value * second;
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++, out += stride) {
        if (add) sums[row][0] += get(out, LANES), sums[row][1] += get(out + LANES, LANES);
        put(out, sums[row][0], LANES);
        put(out + LANES, sums[row][1], LANES);
    }
}
