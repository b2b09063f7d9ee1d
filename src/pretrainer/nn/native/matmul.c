/* fp32 matmuls, after Goto and van de Geijn (2008).
 *
 * Both factors are copied, block by block, into the order in which a tile of registers consumes
 * them, so a transposed factor costs no more than a plain one. One of a factor's strides is 1.
 */
#include "vectors.h"
#include <xmmintrin.h>

enum {
    DEPTH = 256,          /* a strip of the right factor, DEPTH x TILE_COLUMNS, stays in L1 */
    BLOCK_ROWS = 96,      /* a block of the left factor, BLOCK_ROWS x DEPTH, stays in L2 */
    BLOCK_COLUMNS = 1024, /* a block of the right factor, DEPTH x BLOCK_COLUMNS, stays in L3 */
    PATCH = 500000,       /* a patch of the result with this many entries is worth halving */
    STREAMED = 256,       /* columns of a block of the right factor that stays in L2 */
    LEFT_FLOATS = BLOCK_ROWS * DEPTH,
    RIGHT_FLOATS = DEPTH * BLOCK_COLUMNS,
};

/* Copy `lines` x `depth` into strips of `width` interleaved lines, padding the last with zeros. */
INLINE void pack(float *to, Factor in, Size lines, Size depth, const int width) {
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

INLINE void packed_tile(float *out, Size stride, const float *left, const float *right, Size rows,
                        Size columns, Size depth, int add) {
    const Factor a = {left, 1, TILE_ROWS}, b = {right, 1, TILE_COLUMNS};
    if (rows >= TILE_ROWS && columns >= TILE_COLUMNS) {
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++) __builtin_prefetch(out + row * stride, 1);
        tile(out, stride, a, b, TILE_ROWS, depth, add);
        return;
    }
    float edge[TILE_ROWS][TILE_COLUMNS];
    tile(edge[0], TILE_COLUMNS, a, b, TILE_ROWS, depth, 0);
    for (Size row = 0; row < least(rows, TILE_ROWS); row++, out += stride)
        for (Size i = 0; i < least(columns, TILE_COLUMNS); i += LANES) {
            const Floats x = get(edge[row] + i, LANES);
            put(out + i, add ? x + get(out + i, columns - i) : x, columns - i);
        }
}

/* A row-major left factor is read without packing. A few of its rows stay in L1 while a block
 * of the right factor streams from L2, and the result is written along its rows. */
static void multiply_rows(Factor left, Factor right, float *out, Size stride, Size rows, Size columns,
                          Size depth, int add, float *space) {
    float *packed_left = space, *packed_right = space + LEFT_FLOATS;
    for (Size column = 0; column < columns; column += STREAMED)
        for (Size d = 0; d < depth; d += DEPTH) {
            const Size wide = least(STREAMED, columns - column), deep = least(DEPTH, depth - d);
            const Size whole = wide / TILE_COLUMNS * TILE_COLUMNS;
            pack(packed_right, from(right, column, d), wide, deep, TILE_COLUMNS);
            for (Size row = 0; row < rows; row += TILE_ROWS) {
                const Factor a = {from(left, row, d).data, left.line_stride, 1};
                float *to = out + row * stride + column;
                Size j = 0;
                for (; j < whole && row + TILE_ROWS <= rows; j += TILE_COLUMNS) {
#pragma GCC unroll 6
                    for (int i = 0; i < TILE_ROWS; i++) {
                        __builtin_prefetch(to + i * stride + j, 1);
                        if (j < deep) __builtin_prefetch(from(a, TILE_ROWS + i, j).data);
                    }
                    const Factor b = {packed_right + j * deep, 1, TILE_COLUMNS};
                    tile(to + j, stride, a, b, TILE_ROWS, deep, add || d > 0);
                }
                if (j < wide) pack(packed_left, a, least(TILE_ROWS, rows - row), deep, TILE_ROWS);
                for (; j < wide; j += TILE_COLUMNS)
                    packed_tile(to + j, stride, packed_left, packed_right + j * deep, rows - row,
                                wide - j, deep, add || d > 0);
            }
        }
}

static void multiply(Factor left, Factor right, float *out, Size stride, Size rows, Size columns,
                     Size depth, int add, float *space) {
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
                        packed_tile(out + (row + i) * stride + column + j, stride, packed_left + i * deep,
                                    packed_right + j * deep, tall - i, wide - j, deep, add || d > 0);
            }
        }
}

/* Write or add left[n] @ right[n] to out[n], for batches of matrices. `out` is contiguous. */
int matmul(const Tensor *left, const Tensor *right, const Tensor *out, Size add, int threads) {
    const Size count = out->size[0], rows = out->size[1], columns = out->size[2], depth = left->size[2];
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
        if (!space) space = scratch(LEFT_FLOATS + RIGHT_FLOATS);
        failed = !space;
#pragma omp for schedule(dynamic) collapse(3) nowait
        for (Size n = 0; n < count; n++)
            for (Size row = 0; row < rows; row += tall)
                for (Size column = 0; column < columns; column += wide) {
                    const Factor a = {(float *)left->data + n * left->stride[0], left->stride[1], left->stride[2]};
                    const Factor b = {(float *)right->data + n * right->stride[0], right->stride[2], right->stride[1]};
                    if (space)
                        (a.depth_stride == 1 ? multiply_rows : multiply)(from(a, row, 0), from(b, column, 0),
                                 (float *)out->data + (n * rows + row) * columns + column, columns,
                                 least(tall, rows - row), least(wide, columns - column), depth, add, space);
                }
    }
    return failed;
}
