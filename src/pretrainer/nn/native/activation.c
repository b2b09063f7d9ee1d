/* Activation functions, gated or not, and their gradients, in one pass each. */
#include "vectors.h"

enum Kind { GELU, GELU_FAST, QUICK_GELU, RELU, RELU2, SILU }; /* as in activation.py */
typedef struct {
    Floats value, slope;
} Point;

/* x * sigmoid(inner), where `rate` is the derivative of `inner` with respect to x. */
INLINE Point swish(Floats x, Floats inner, Floats rate) {
    const Floats open = sigmoid(inner);
    return (Point){x * open, open + x * rate * open * (1 - open)};
}

/* The normal distribution's tail is Abramowitz and Stegun's 26.2.17, accurate to 7.5e-8. */
INLINE Point gelu(Floats x) {
    const Floats density = 0.398942280f * exponential(-0.5f * x * x);
    const Floats t = 1 / (1 + 0.2316419f * (Floats)((Bits)x & 0x7fffffff));
    const Floats late = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const Floats tail = density * t * (0.319381530f + t * (-0.356563782f + t * late));
    const Floats below = where(x < 0, tail, 1 - tail);
    return (Point){x * below, below + x * density};
}

INLINE Point at(const enum Kind kind, Floats x) {
    const float steep = 1.595769122f, cubic = 0.044715f * steep;
    const Floats positive = where(x < 0, all(0), x);
    switch (kind) {
    case GELU: return gelu(x);
    case GELU_FAST: return swish(x, x * (steep + cubic * x * x), steep + 3 * cubic * x * x);
    case QUICK_GELU: return swish(x, 1.702f * x, all(1.702f));
    case RELU: return (Point){positive, where(x > 0, all(1), all(0))};
    case RELU2: return (Point){positive * positive, 2 * positive};
    default: return swish(x, x, all(1));
    }
}

INLINE void span(const enum Kind kind, const Value *in, const Value *up, const Value *grad, Value *out,
                 Value *up_grad, Size start, Size stop) {
    for (Size i = start; !grad && i < stop; i += LANES) {
        const Floats value = at(kind, load(in + i, stop - i)).value;
        store(out + i, up ? value * load(up + i, stop - i) : value, stop - i);
    }
    for (Size i = start; grad && i < stop; i += LANES) {
        const Point point = at(kind, load(in + i, stop - i));
        Floats back = load(grad + i, stop - i);
        if (up) store(up_grad + i, back * point.value, stop - i), back *= load(up + i, stop - i);
        store(out + i, back * point.slope, stop - i);
    }
}

INLINE Value *data(const Tensor *flat) { return flat ? flat->data : NULL; }

/* Write f(in) * up to `out` or, given `grad`, the gradients of `in` and of `up`. All are flat. */
int activation(Size kind, const Tensor *in, const Tensor *up, const Tensor *grad, const Tensor *out,
               const Tensor *up_grad, int threads) {
    const Size count = in->size[0], step = 4096;
#pragma omp parallel for num_threads(worth(threads, count)) schedule(guided)
    for (Size start = 0; start < count; start += step) {
#define CASE(name)                                                                                   \
    case name:                                                                                       \
        span(name, data(in), data(up), data(grad), data(out), data(up_grad), start,                  \
             least(start + step, count));                                                            \
        break;
        switch (kind) { CASE(GELU) CASE(GELU_FAST) CASE(QUICK_GELU) CASE(RELU) CASE(RELU2) CASE(SILU) }
    }
    return 0;
}
