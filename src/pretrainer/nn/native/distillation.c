/* The distillation loss and its gradient, while a row of each model's logits is in the CPU cache. */
#include "vectors.h"

typedef struct {
    const Tensor *logits;
    const float *bias;
    float cap;
} Head;

/* Write a row's logits with their bias and cap, padded with -infinity, and return the largest. */
INLINE float read_scores(Head head, Size row, float *scores) {
    const Size classes = head.logits->size[1];
    const Value *logits = row_of(head.logits, row);
    Floats tops = all(-INFINITY);
    for (Size i = 0; i < classes; i += LANES) {
        Floats x = load(logits + i, classes - i);
        if (head.bias) x += get(head.bias + i, classes - i);
        if (head.cap) x = 2 * head.cap * sigmoid(x * (2 / head.cap)) - head.cap; /* cap * tanh(x / cap) */
        if (__builtin_expect(classes - i < LANES, 0)) x = where(first_lanes(classes - i), x, all(-INFINITY));
        tops = larger(x, tops);
        put(scores + i, x, LANES);
    }
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    return top;
}

/* Write the numerators of a softmax at a temperature, and return their sum. */
INLINE float exponentiate(const float *scores, Size classes, float top, float temperature, float *weights) {
    Floats totals = all(0);
    for (Size i = 0; i < classes; i += LANES) {
        const Floats weight = exponential((get(scores + i, LANES) - top) * (1 / temperature));
        totals += weight;
        put(weights + i, weight, LANES);
    }
    return sum(totals);
}

/* Write whether the row is correct, its cross-entropy and its KL divergence, and replace the
 * student's logits with their gradient. `space` has five rows of `padded` numbers. */
INLINE void distill_row(Head student, Head teacher, Size row, Size label, float temperature,
                        float label_weight, float *space, Size padded, float *result) {
    const Size classes = student.logits->size[1], known = teacher.logits->size[1];
    float *scores = space, *teacher_scores = space + padded, *teacher_weights = space + 2 * padded;
    float *weights = space + 3 * padded, *soft_weights = temperature == 1 ? weights : space + 4 * padded;
    const float top = read_scores(student, row, scores), teacher_top = read_scores(teacher, row, teacher_scores);
    const float total = exponentiate(scores, classes, top, 1, weights);
    const float soft_total = temperature == 1 ? total : exponentiate(scores, classes, top, temperature, soft_weights);
    const float teacher_total = exponentiate(teacher_scores, known, teacher_top, temperature, teacher_weights);

    const float soft_share = (1 - label_weight) * temperature;
    Value *grad = row_of(student.logits, row);
    Floats gaps = all(0);
    Ints leaders = {0};
    for (Size i = 0; i < classes; i += LANES) {
        const Floats x = get(scores + i, LANES);
        leaders -= x == top;
        Floats slope = get(weights + i, LANES) * (label_weight / total);
        slope += get(soft_weights + i, LANES) * (soft_share / soft_total);
        if (i < known) {
            const Floats target = get(teacher_weights + i, LANES);
            const Floats gap = (get(teacher_scores + i, LANES) - teacher_top) - (x - top);
            gaps += where(target == 0, all(0), target * gap);
            slope -= target * (soft_share / teacher_total);
        }
        if (i <= label && label < i + LANES) slope -= where(lanes() == (int32_t)(label - i), all(label_weight), all(0));
        if (student.cap) slope *= 1 - x * x * (1 / (student.cap * student.cap));
        store(grad + i, slope, classes - i);
    }
    result[0] = scores[label] == top && sum(__builtin_convertvector(leaders, Floats)) == 1;
    result[1] = logf(total) + (top - scores[label]);
    result[2] = sum(gaps) / (temperature * teacher_total) + logf(soft_total / teacher_total);
}

/* A negative label is not scored. The teacher may have fewer classes. `results` is (rows, 3). */
int distillation(const Tensor *logits, const Tensor *bias, double cap, const Tensor *teacher_logits,
                 const Tensor *teacher_bias, double teacher_cap, const Tensor *labels, double temperature,
                 double label_weight, const Tensor *results, int threads) {
    const Head student = {logits, bias ? bias->data : NULL, cap};
    const Head teacher = {teacher_logits, teacher_bias ? teacher_bias->data : NULL, teacher_cap};
    const Size padded = parts(logits->size[1], 16) * 16;
    int failed = 0;
#pragma omp parallel num_threads(worth(threads, logits->size[0] * padded)) reduction(| : failed)
    {
        float *space = scratch(5 * padded);
        failed = !space;
#pragma omp for schedule(guided) nowait
        for (Size row = 0; row < logits->size[0]; row++) {
            const Size label = ((Size *)labels->data)[row];
            float *result = (float *)results->data + 3 * row;
            if (label < 0 || !space) {
                memset(row_of(logits, row), 0, logits->size[1] * sizeof(Value));
                result[0] = result[1] = result[2] = 0;
            } else distill_row(student, teacher, row, label, temperature, label_weight, space, padded, result);
        }
        free(space);
    }
    return failed;
}
