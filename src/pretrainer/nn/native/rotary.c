/* Rotary positions. The backward pass is the same rotation in the opposite direction. */
#include "vectors.h"

/* `in` and `out` are (batch, length, heads, width), and `cos` and `sin` (batch, length, width / 2). */
int rotary(const Tensor *in, const Tensor *cos, const Tensor *sin, double direction, const Tensor *out,
           int threads) {
    const Size *size = in->size, half = size[3] / 2;
#pragma omp parallel for num_threads(worth(threads, size[0] * out->stride[0])) collapse(2)
    for (Size row = 0; row < size[0]; row++)
        for (Size token = 0; token < size[1]; token++) {
            const float *cosines = (float *)cos->data + row * cos->stride[0] + token * cos->stride[1];
            const float *sines = (float *)sin->data + row * sin->stride[0] + token * sin->stride[1];
            for (Size head = 0; head < size[2]; head++) {
                const Value *source = row_of(in, row) + token * in->stride[1] + head * in->stride[2];
                Value *to = row_of(out, row) + token * out->stride[1] + head * out->stride[2];
                for (Size i = 0; i < half; i += LANES) {
                    const Size left = half - i;
                    const Floats x = load(source + i, left), y = load(source + half + i, left);
                    const Floats c = get(cosines + i, left), s = get(sines + i, left) * (float)direction;
                    store(to + i, x * c - y * s, left);
                    store(to + half + i, y * c + x * s, left);
                }
            }
        }
    return 0;
}
