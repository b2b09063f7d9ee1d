/* fp32 matrix products for x86 processors with AVX2, after Goto and van de Geijn (2008).
 *
 * Both factors are copied, block by block, into the order in which a 6 x 16 tile of registers
 * consumes them, so a transposed factor costs no more than a plain one. Each entry of the result
 * is summed in the same order whatever the number of threads.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t Size;

enum {
    TILE_ROWS = 6,
    TILE_COLUMNS = 16,
    DEPTH = 256,          /* a strip of the right factor, DEPTH x TILE_COLUMNS, stays in L1 */
    BLOCK_ROWS = 96,      /* a block of the left factor, BLOCK_ROWS x DEPTH, stays in L2 */
    BLOCK_COLUMNS = 1024, /* a block of the right factor, DEPTH x BLOCK_COLUMNS, stays in L3 */
    PATCH = 500000,       /* entries of the result from which a patch is worth halving */
    LEFT_FLOATS = BLOCK_ROWS * DEPTH,
    RIGHT_FLOATS = DEPTH * BLOCK_COLUMNS,
};

/* Lines are the left factor's rows or the right one's columns. One of the two strides is 1. */
typedef struct {
    const float *data;
    Size line_stride, depth_stride;
} Factor;

static inline Size least(Size a, Size b) { return a < b ? a : b; }
static inline Size parts(Size whole, Size part) { return (whole + part - 1) / part; }

static inline Factor from(Factor factor, Size line, Size depth) {
    factor.data += line * factor.line_stride + depth * factor.depth_stride;
    return factor;
}

/* Copy `lines` x `depth` into strips of `width` interleaved lines, padding the last with zeros. */
static inline __attribute__((always_inline)) void
pack(float *to, Factor in, Size lines, Size depth, const int width) {
    const Size whole = lines / width * width, stride = in.line_stride;
    Size done = 0;
    if (stride == 1) {
        for (; done + 8 <= depth; done += 8)
            for (Size line = 0; line < whole; line += width)
                for (Size d = done; d < done + 8; d++) {
                    const float *source = in.data + d * in.depth_stride + line;
                    __builtin_prefetch(source + 8 * in.depth_stride);
                    memcpy(to + line * depth + d * width, source, width * sizeof(float));
                }
    } else {
        done = depth / 4 * 4;
        for (Size line = 0; line < whole; line += width)
            for (Size d = 0; d < done; d += 4) {
#pragma GCC unroll 8
                for (int i = 0; i < width; i += 2) {
                    const float *source = in.data + (line + i) * stride + d;
                    float *target = to + line * depth + d * width + i;
                    __m128 a = _mm_loadu_ps(source), b = _mm_loadu_ps(source + stride);
                    __m128 low = _mm_unpacklo_ps(a, b), high = _mm_unpackhi_ps(a, b);
                    _mm_storel_pi((__m64 *)target, low);
                    _mm_storeh_pi((__m64 *)(target + width), low);
                    _mm_storel_pi((__m64 *)(target + 2 * width), high);
                    _mm_storeh_pi((__m64 *)(target + 3 * width), high);
                }
            }
    }
    for (Size line = 0; line < lines; line += width)
        for (Size d = line < whole ? done : 0; d < depth; d++)
            for (int i = 0; i < width; i++)
                to[line * depth + d * width + i] = line + i < lines ? *from(in, line + i, d).data : 0;
}

static inline void tile(const float *left, const float *right, Size depth, float *out, Size stride,
                        Size rows, Size columns, int add) {
    __m256 sums[TILE_ROWS][2];
#pragma GCC unroll 6
    for (int row = 0; row < TILE_ROWS; row++) {
        sums[row][0] = sums[row][1] = _mm256_setzero_ps();
        __builtin_prefetch(out + row * stride, 1);
    }
#pragma GCC unroll 4
    for (Size d = 0; d < depth; d++, left += TILE_ROWS, right += TILE_COLUMNS) {
        __m256 first = _mm256_load_ps(right), second = _mm256_load_ps(right + 8);
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++) {
            __m256 value = _mm256_broadcast_ss(left + row);
            sums[row][0] = _mm256_fmadd_ps(value, first, sums[row][0]);
            sums[row][1] = _mm256_fmadd_ps(value, second, sums[row][1]);
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < TILE_ROWS; row++, out += stride) {
        if (row >= rows) break;
        if (columns >= TILE_COLUMNS) {
            if (add) sums[row][0] += _mm256_loadu_ps(out), sums[row][1] += _mm256_loadu_ps(out + 8);
            _mm256_storeu_ps(out, sums[row][0]);
            _mm256_storeu_ps(out + 8, sums[row][1]);
        } else {
            float edge[TILE_COLUMNS];
            _mm256_storeu_ps(edge, sums[row][0]);
            _mm256_storeu_ps(edge + 8, sums[row][1]);
            for (Size i = 0; i < columns; i++) out[i] = add ? out[i] + edge[i] : edge[i];
        }
    }
}

static void multiply(Factor left, Factor right, float *out, Size stride, Size rows, Size columns,
                     Size depth, float *space) {
    float *packed_left = space, *packed_right = space + LEFT_FLOATS;
    for (Size column = 0; column < columns; column += BLOCK_COLUMNS)
        for (Size d = 0; d < depth; d += DEPTH) {
            const Size wide = least(BLOCK_COLUMNS, columns - column), deep = least(DEPTH, depth - d);
            pack(packed_right, from(right, column, d), wide, deep, TILE_COLUMNS);
            for (Size row = 0; row < rows; row += BLOCK_ROWS) {
                const Size tall = least(BLOCK_ROWS, rows - row);
                pack(packed_left, from(left, row, d), tall, deep, TILE_ROWS);
                for (Size j = 0; j < wide; j += TILE_COLUMNS)
                    for (Size i = 0; i < tall; i += TILE_ROWS)
                        tile(packed_left + i * deep, packed_right + j * deep, deep,
                             out + (row + i) * stride + column + j, stride, tall - i, wide - j, d > 0);
            }
        }
}

/* out[n] = left[n] @ right[n] for `count` pairs. `shape` is count, rows, columns and depth, then
 * the three strides of each factor. `out` is contiguous. Returns 0, or 1 if memory ran out. */
int product(const float *left, const float *right, float *out, const Size *shape, int threads) {
    const Size count = shape[0], rows = shape[1], columns = shape[2], depth = shape[3];
    /* Threads share no packed data: moving it between cores costs more than packing it twice.
     * Cut the result into near-square patches until each thread has one, or several if large. */
    Size down = 1, across = 1;
    while (count * down * across < threads ||
           (count * down * across < 8 * threads && rows / down * (columns / across) >= PATCH))
        *(rows / down >= columns / across ? &down : &across) *= 2;
    const Size tall = parts(parts(rows, TILE_ROWS), down) * TILE_ROWS;
    const Size wide = parts(parts(columns, TILE_COLUMNS), across) * TILE_COLUMNS;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        static _Thread_local float *space;
        if (!space) space = aligned_alloc(64, (LEFT_FLOATS + RIGHT_FLOATS) * sizeof(float));
        failed = !space;
#pragma omp for schedule(dynamic) collapse(3) nowait
        for (Size n = 0; n < count; n++)
            for (Size row = 0; row < rows; row += tall)
                for (Size column = 0; column < columns; column += wide) {
                    const Factor a = {left + n * shape[4], shape[5], shape[6]};
                    const Factor b = {right + n * shape[7], shape[9], shape[8]};
                    if (space)
                        multiply(from(a, row, 0), from(b, column, 0),
                                 out + (n * rows + row) * columns + column, columns,
                                 least(tall, rows - row), least(wide, columns - column), depth, space);
                }
    }
    return failed;
}
