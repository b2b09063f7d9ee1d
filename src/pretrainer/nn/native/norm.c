/* LayerNorm and RMSNorm. The backward pass recomputes a row's statistics while it is in the cache. */
#include "vectors.h"

typedef struct {
    float mean, scale;
} Spread;

INLINE Floats centred(const Value *row, Size i, Size width, float mean) {
    const Floats x = load(row + i, width - i) - mean;
    return width - i < LANES ? where(first_lanes(width - i), x, all(0)) : x;
}

INLINE Spread spread(const Value *row, Size width, int centre, float eps) {
    Floats plain = all(0), squares = all(0);
    for (Size i = 0; centre && i < width; i += LANES) plain += load(row + i, width - i);
    const float mean = centre ? sum(plain) / width : 0;
    for (Size i = 0; i < width; i += LANES) {
        const Floats x = centred(row, i, width, mean);
        squares += x * x;
    }
    return (Spread){mean, 1 / sqrtf(sum(squares) / width + eps)};
}

int norm(const Tensor *in, const Tensor *weight, const Tensor *bias, Size centre, double eps,
         const Tensor *out, int threads) {
    const Size rows = in->size[0], width = in->size[1];
    const float *weights = weight ? weight->data : NULL, *biases = bias ? bias->data : NULL;
#pragma omp parallel for num_threads(worth(threads, rows * width))
    for (Size row = 0; row < rows; row++) {
        const Value *source = row_of(in, row);
        Value *to = row_of(out, row);
        const Spread by = spread(source, width, centre, eps);
        for (Size i = 0; i < width; i += LANES) {
            Floats x = (load(source + i, width - i) - by.mean) * by.scale;
            if (weights) x *= get(weights + i, width - i);
            store(to + i, biases ? x + get(biases + i, width - i) : x, width - i);
        }
    }
    return 0;
}

/* `sums` starts as zeros, (groups, 2, width). Each group of rows adds its gradients of the weight
 * and the bias to its own entry, and the caller sums the entries. */
int norm_backward(const Tensor *in, const Tensor *weight, const Tensor *grad, Size centre, double eps,
                  const Tensor *out, const Tensor *sums, int threads) {
    const Size rows = in->size[0], width = in->size[1], shares = sums->size[0], each = parts(rows, shares);
    const float *weights = weight ? weight->data : NULL;
#pragma omp parallel for num_threads(worth(threads, rows * width))
    for (Size share = 0; share < shares; share++)
        for (Size row = share * each; row < least(rows, (share + 1) * each); row++) {
            const Value *source = row_of(in, row), *back = row_of(grad, row);
            Value *to = row_of(out, row);
            float *gain_sum = (float *)sums->data + share * 2 * width, *bias_sum = gain_sum + width;
            const Spread by = spread(source, width, centre, eps);
            Floats plain = all(0), along = all(0);
            for (Size i = 0; i < width; i += LANES) {
                const Size left = width - i;
                Floats x = (load(source + i, left) - by.mean) * by.scale, slope = load(back + i, left);
                if (weights) {
                    put(gain_sum + i, get(gain_sum + i, left) + slope * x, left);
                    put(bias_sum + i, get(bias_sum + i, left) + slope, left);
                    slope *= get(weights + i, left);
                }
                plain += slope, along += slope * x;
            }
            const float shift = centre ? sum(plain) / width : 0, lean = sum(along) / width;
            for (Size i = 0; i < width; i += LANES) {
                const Size left = width - i;
                Floats x = (load(source + i, left) - by.mean) * by.scale, slope = load(back + i, left);
                if (weights) slope *= get(weights + i, left);
                store(to + i, (slope - shift - x * lean) * by.scale, left);
            }
        }
    return 0;
}
