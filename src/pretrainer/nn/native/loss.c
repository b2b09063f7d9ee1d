/* Cross-entropy and its gradient, computed together while a row of logits is in the CPU cache. */
#include "vectors.h"

typedef struct {
    Size classes;
    const float *bias;
    float cap, smoothing;
} Rule;

/* Write the row's loss and whether it is correct, and replace its logits with their gradient. */
INLINE void score_row(Value *logits, Size label, Rule rule, const int capped, float *scores,
                      float *weights, float *result) {
    const Size classes = rule.classes;
    const float other = rule.smoothing ? rule.smoothing / (classes - 1) : 0, own = 1 - rule.smoothing - other;
    Floats tops = all(-INFINITY), plain = all(0), totals = all(0);
    for (Size i = 0; i < classes; i += LANES) {
        Floats x = load(logits + i, classes - i);
        if (rule.bias) x += get(rule.bias + i, classes - i);
        if (capped) x = 2 * rule.cap * sigmoid(x * (2 / rule.cap)) - rule.cap; /* cap * tanh(x / cap) */
        if (__builtin_expect(classes - i < LANES, 0)) {
            plain += where(first_lanes(classes - i), x, all(0));
            x = where(first_lanes(classes - i), x, all(-INFINITY));
        } else plain += x;
        tops = larger(x, tops);
        put(scores + i, x, LANES);
    }
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    const float chosen = scores[label]; /* without a cap, the exponentials overwrite the scores */
    Ints leaders = {0};
    for (Size i = 0; i < classes; i += LANES) {
        const Floats x = get(scores + i, LANES), weight = exponential(x - top);
        leaders -= x == top;
        totals += weight;
        put(weights + i, weight, LANES);
    }
    const float total = sum(totals);
    result[0] = logf(total) + (top - own * chosen - (other ? other * sum(plain) : 0));
    result[1] = chosen == top && sum(__builtin_convertvector(leaders, Floats)) == 1;
    weights[label] -= own * total;
    for (Size i = 0; i < classes; i += LANES) {
        Floats slope = get(weights + i, LANES) * (1 / total) - other;
        if (capped) {
            const Floats tanh = get(scores + i, LANES) * (1 / rule.cap);
            slope *= 1 - tanh * tanh;
        }
        store(logits + i, slope, classes - i);
    }
}

/* A negative label is not scored. `results` is (rows, 2). */
int cross_entropy(const Tensor *logits, const Tensor *bias, const Tensor *labels, double cap,
                  double smoothing, const Tensor *results, int threads) {
    const Rule rule = {logits->size[1], bias ? bias->data : NULL, cap, smoothing};
    const Size padded = parts(rule.classes, 16) * 16;
    int failed = 0;
#pragma omp parallel num_threads(worth(threads, logits->size[0] * padded)) reduction(| : failed)
    {
        float *space = scratch(2 * padded);
        failed = !space;
#pragma omp for schedule(guided) nowait
        for (Size row = 0; row < logits->size[0]; row++) {
            const Size label = ((Size *)labels->data)[row];
            float *result = (float *)results->data + 2 * row;
            if (label < 0 || !space) {
                memset(row_of(logits, row), 0, rule.classes * sizeof(Value));
                result[0] = result[1] = 0;
            } else if (cap) score_row(row_of(logits, row), label, rule, 1, space, space + padded, result);
            else score_row(row_of(logits, row), label, rule, 0, space, space, result);
        }
        free(space);
    }
    return failed;
}
