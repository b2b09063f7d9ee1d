/* Attention in linear memory, after Dao (2023), with masks, biases and dropout.
 *
 * A thread takes one head of one row, a block of queries at a time. Scores lie key by key with the
 * queries in a vector's lanes, so the softmax needs no sum across lanes. Keys that none of the
 * block's queries sees are skipped: the future, padding, other documents and what is beyond a window.
 */
#include "vectors.h"

enum { BLOCK = 32, VECTORS = BLOCK / LANES, KEYS = 48 /* so that their scores stay in L1 */ };

typedef struct {
    const Tensor *queries, *keys, *values; /* (batch, heads, length, head_dim) */
    const Tensor *first, *stop;            /* each query's range of keys: Sizes, (batch, queries) */
    const Tensor *prefix;                  /* bytes, (batch, keys); later keys outside it are hidden */
    const Tensor *bias;                    /* floats, (batch, heads, keys, queries) */
    const Tensor *table;                   /* floats, (heads, 2 * keys - 1): a bias for each distance */
    int causal;
    float scale, rate;
    Size seed;
} Problem;

typedef struct {
    Size row, head, width, padded; /* `width` is head_dim, and `padded` rounds it up to tiles */
    Size start, count;             /* the block's queries */
    Size low, high;                /* the range of keys that any of these queries sees */
    Size common_low, common_high;  /* the range that all of them see, apart from a prefix */
    Ints first[VECTORS], stop[VECTORS];
    Bits salt[VECTORS];
} Block;

INLINE Size place(const Tensor *t, Size row, Size head, Size index) {
    return row * t->stride[0] + head * t->stride[1] + index * t->stride[2];
}

INLINE Size entry(const Tensor *t, Size row, Size column) { return row * t->stride[0] + column * t->stride[1]; }

/* Return where a table has the distance from `key` to the block's first query. */
INLINE Size distance(const Block *at, const Problem *p, Size key) {
    return at->start - key + p->keys->size[2] - 1;
}

/* Write or add left @ right to `out`, for whole tiles of columns. */
static void multiply(float *out, Size stride, Factor left, Factor right, Size rows, Size columns,
                     Size depth, int add) {
    for (Size column = 0; column < columns; column += TILE_COLUMNS)
        for (Size row = 0; row < rows;) {
            float *to = out + row * stride + column;
            const Factor a = from(left, row, 0), b = from(right, column, 0);
            const Size rest = rows - row;
            if (rest >= 6 && rest != 8) tile(to, stride, a, b, 6, depth, add), row += 6;
            else if (rest >= 4) tile(to, stride, a, b, 4, depth, add), row += 4;
            else tile(to, stride, a, b, 1, depth, add), row += 1;
        }
}

/* Copy `count` vectors of a head into padded fp32 rows. */
static void gather(float *to, const Block *at, const Tensor *t, Size start, Size count, float scale) {
    const Size head = at->head;
    for (Size i = 0; i < count; i++, to += at->padded) {
        const Value *source = (Value *)t->data + place(t, at->row, head, start + i);
        for (Size d = 0; d < at->padded; d += LANES)
            put(to + d, d < at->width ? load(source + d, at->width - d) * scale : all(0), LANES);
    }
}

static void scatter(const Tensor *t, const Block *at, Size index, const float *source, float scale) {
    Value *to = (Value *)t->data + place(t, at->row, at->head, index);
    for (Size d = 0; d < at->width; d += LANES)
        store(to + d, get(source + d, LANES) * scale, at->width - d);
}

/* Copy the block's vectors both ways, as rows and as columns. */
static void gather_block(float *rows, float *columns, const Block *at, const Tensor *t, float scale) {
    gather(rows, at, t, at->start, at->count, scale);
    memset(rows + at->count * at->padded, 0, (BLOCK - at->count) * at->padded * sizeof(float));
    for (Size d = 0; d < at->width; d++)
#pragma GCC unroll 8
        for (int i = 0; i < BLOCK; i++) columns[d * BLOCK + i] = rows[i * at->padded + d];
}

static void gather_keys(float *keys, float *values, Block at, const Problem *p) {
    at.head /= p->queries->size[1] / p->keys->size[1];
    gather(keys, &at, p->keys, 0, p->keys->size[2], 1);
    gather(values, &at, p->values, 0, p->keys->size[2], 1);
}

/* Steele, Lea and Flood's SplitMix64. */
INLINE uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static void move_to(Block *at, const Problem *p, Size start) {
    const Size length = p->keys->size[2], *size = p->queries->size;
    at->start = start, at->count = least(BLOCK, size[2] - start);
    at->low = at->common_high = length, at->high = at->common_low = 0;
    for (int i = 0; i < BLOCK; i++) {
        const Size query = start + least(i, at->count - 1);
        Size first = 0, stop = p->causal ? least(query + 1, length) : length;
        if (p->first) {
            first = most(first, ((Size *)p->first->data)[entry(p->first, at->row, query)]);
            stop = least(stop, ((Size *)p->stop->data)[entry(p->stop, at->row, query)]);
        }
        at->first[i / LANES][i % LANES] = first, at->stop[i / LANES][i % LANES] = stop;
        at->low = least(at->low, first), at->common_low = most(at->common_low, first);
        at->high = most(at->high, stop), at->common_high = least(at->common_high, stop);
        const uint64_t serial = (at->row * size[1] + at->head) * size[2] + query;
        at->salt[i / LANES][i % LANES] = mixed(p->seed + serial * 0x9e3779b97f4a7c15);
    }
}

/* Dropout's factors for one key. They are a hash of the position, so no mask is stored. */
INLINE Floats kept(const Block *at, const Problem *p, Size key, int vector) {
    Bits x = at->salt[vector] ^ (uint32_t)mixed(key);
    x = (x ^ x >> 16) * 0x85ebca6b; /* the finaliser of Appleby's MurmurHash3 */
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return where((Ints)(x >> 8) < (int32_t)(p->rate * 0x1p24f), all(0), all(1 / (1 - p->rate)));
}

/* Write the scores of `count` keys from `low` on, with the bias, and -inf where they are hidden. */
static void score(float *scores, const Block *at, const Problem *p, const float *keys,
                  const float *columns, Size low, Size count) {
    const Factor left = {keys + low * at->padded, at->padded, 1}, right = {columns, 1, BLOCK};
    multiply(scores, BLOCK, left, right, count, BLOCK, at->width, 0);
    for (Size key = low; key < low + count; key++, scores += BLOCK) {
        if (p->bias) {
            const float *bias = (float *)p->bias->data + place(p->bias, at->row, at->head, key);
            for (int i = 0; i < at->count; i += LANES)
                *(Floats *)(scores + i) += get(bias + at->start + i, at->count - i);
        }
        if (p->table) {
            const float *bias = (float *)p->table->data + entry(p->table, at->head, distance(at, p, key));
            for (int i = 0; i < at->count; i += LANES) *(Floats *)(scores + i) += get(bias + i, at->count - i);
        }
        if (key < at->common_low || key >= at->common_high)
            for (int i = 0; i < BLOCK; i += LANES) {
                const Ints after = at->first[i / LANES] <= (int32_t)key;
                const Ints before = at->stop[i / LANES] > (int32_t)key;
                put(scores + i, where(after & before, get(scores + i, LANES), all(-INFINITY)), LANES);
            }
        if (p->prefix && key > at->start && !((uint8_t *)p->prefix->data)[entry(p->prefix, at->row, key)])
            for (int i = 0; i < least(BLOCK, key - at->start); i++) scores[i] = -INFINITY;
    }
}

static void forward(Block *at, const Problem *p, const Tensor *out, float *lse, float *space) {
    const Size length = p->keys->size[2], padded = at->padded;
    float *keys = space, *values = keys + length * padded, *rows = values + length * padded;
    float *columns = rows + BLOCK * padded, *weights = columns + BLOCK * padded;
    gather_keys(keys, values, *at, p);
    for (Size start = 0; start < p->queries->size[2]; start += BLOCK) {
        move_to(at, p, start);
        gather_block(rows, columns, at, p->queries, p->scale);
        Floats top[VECTORS], total[VECTORS];
        for (int v = 0; v < VECTORS; v++) top[v] = all(-0x1p127f), total[v] = all(0);
        for (Size low = at->low; low < at->high; low += KEYS) {
            const Size count = least(KEYS, at->high - low);
            score(weights + low * BLOCK, at, p, keys, columns, low, count);
            for (Size key = low; key < low + count; key++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++)
                    top[v] = larger(((Floats *)weights)[key * VECTORS + v], top[v]);
        }
        memset(rows, 0, BLOCK * padded * sizeof(float));
        for (Size low = at->low; low < at->high; low += KEYS) {
            const Size count = least(KEYS, at->high - low);
            for (Size key = low; key < low + count; key++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) {
                    Floats *slot = (Floats *)weights + key * VECTORS + v;
                    const Floats weight = exponential(*slot - top[v]);
                    total[v] += weight;
                    *slot = p->rate ? weight * kept(at, p, key, v) : weight;
                }
            const Factor left = {weights + low * BLOCK, 1, BLOCK};
            multiply(rows, padded, left, (Factor){values + low * padded, 1, padded}, BLOCK, padded, count, 1);
        }
        for (int i = 0; i < at->count; i++) { /* a query that sees nothing gives zeros */
            const float whole = total[i / LANES][i % LANES];
            scatter(out, at, start + i, rows + i * padded, whole ? 1 / whole : 0);
            lse[start + i] = whole ? top[i / LANES][i % LANES] + logf(whole) : INFINITY;
        }
    }
}

typedef struct {
    const Tensor *out, *grad;              /* the forward pass's output, and its gradient */
    const Tensor *queries, *keys, *values; /* the gradients to write, with one head per query head */
    const Tensor *bias, *table;            /* their gradients for each row, which start as zeros */
} Gradients;

static void backward(Block *at, const Problem *p, const Gradients *s, const float *lse, float *space) {
    const Size length = p->keys->size[2], padded = at->padded, head = length * padded, block = BLOCK * padded;
    float *keys = space, *values = keys + head, *key_grads = values + head, *value_grads = key_grads + head;
    float *rows = value_grads + head, *columns = rows + block, *query_grads = columns + block;
    float *grad_rows = query_grads + block, *grad_columns = grad_rows + block;
    float *weights = grad_columns + block, *score_grads = weights + KEYS * BLOCK;
    gather_keys(keys, values, *at, p);
    memset(key_grads, 0, 2 * head * sizeof(float));
    for (Size start = 0; start < p->queries->size[2]; start += BLOCK) {
        move_to(at, p, start);
        gather_block(rows, columns, at, p->queries, p->scale);
        gather_block(grad_rows, grad_columns, at, s->grad, 1);
        gather(query_grads, at, s->out, start, at->count, 1);
        float level[BLOCK], along[BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            Floats dot = all(0);
            for (Size d = i * padded; i < at->count && d < (i + 1) * padded; d += LANES)
                dot += get(query_grads + d, LANES) * get(grad_rows + d, LANES);
            along[i] = sum(dot), level[i] = i < at->count ? lse[start + i] : INFINITY;
        }
        memset(query_grads, 0, block * sizeof(float));
        for (Size low = at->low; low < at->high; low += KEYS) {
            const Size count = least(KEYS, at->high - low), skip = low * padded;
            score(weights, at, p, keys, columns, low, count);
            multiply(score_grads, BLOCK, (Factor){values + skip, padded, 1}, (Factor){grad_columns, 1, BLOCK},
                     count, BLOCK, at->width, 0);
            for (Size key = 0; key < count; key++)
#pragma GCC unroll 4
                for (int i = 0; i < BLOCK; i += LANES) {
                    Floats *weight = (Floats *)(weights + key * BLOCK + i);
                    Floats *slope = (Floats *)(score_grads + key * BLOCK + i);
                    const Floats share = exponential(*weight - get(level + i, LANES));
                    *weight = p->rate ? share * kept(at, p, low + key, i / LANES) : share;
                    *slope = *weight * *slope - share * get(along + i, LANES);
                }
            for (Size key = 0; s->bias && key < count; key++)
                memcpy((float *)s->bias->data + place(s->bias, at->row, at->head, low + key) + start,
                       score_grads + key * BLOCK, at->count * sizeof(float));
            for (Size key = 0; s->table && key < count; key++) {
                float *to = (float *)s->table->data + place(s->table, at->row, at->head, distance(at, p, low + key));
                for (int i = 0; i < at->count; i += LANES)
                    put(to + i, get(to + i, at->count - i) + get(score_grads + key * BLOCK + i, LANES), at->count - i);
            }
            multiply(value_grads + skip, padded, (Factor){weights, BLOCK, 1},
                     (Factor){grad_rows, 1, padded}, count, padded, at->count, 1);
            multiply(key_grads + skip, padded, (Factor){score_grads, BLOCK, 1}, (Factor){rows, 1, padded},
                     count, padded, at->count, 1);
            multiply(query_grads, padded, (Factor){score_grads, 1, BLOCK}, (Factor){keys + skip, 1, padded},
                     BLOCK, padded, count, 1);
        }
        for (int i = 0; i < at->count; i++) scatter(s->queries, at, start + i, query_grads + i * padded, p->scale);
    }
    for (Size key = 0; key < length; key++) {
        scatter(s->keys, at, key, key_grads + key * padded, 1);
        scatter(s->values, at, key, value_grads + key * padded, 1);
    }
}

/* `lse` is each query's log-sum-exp. The forward pass writes it, and the backward pass
 * (which runs if `grad` is given) reads it. */
int attention(const Tensor *queries, const Tensor *keys, const Tensor *values, const Tensor *first,
              const Tensor *stop, const Tensor *prefix, const Tensor *bias, const Tensor *table, Size seed,
              Size causal, double scale, double rate, const Tensor *out, const Tensor *lse,
              const Tensor *grad, const Tensor *query_grads, const Tensor *key_grads,
              const Tensor *value_grads, const Tensor *bias_grads, const Tensor *table_grads, int threads) {
    const Problem problem = {queries, keys, values, first, stop, prefix, bias, table, causal, scale, rate, seed};
    const Gradients gradients = {out, grad, query_grads, key_grads, value_grads, bias_grads, table_grads};
    const Size *size = queries->size, padded = parts(size[3], TILE_COLUMNS) * TILE_COLUMNS;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        const Size length = keys->size[2];
        float *space = scratch((4 * length + 5 * BLOCK) * padded + (length + 2 * KEYS) * BLOCK);
        failed = !space;
#pragma omp for schedule(dynamic) nowait
        for (Size task = 0; task < size[0] * size[1]; task++) {
            Block at = {.row = task / size[1], .head = task % size[1], .width = size[3], .padded = padded};
            float *task_lse = (float *)lse->data + task * size[2];
            if (space && grad) backward(&at, &problem, &gradients, task_lse, space);
            else if (space) forward(&at, &problem, out, task_lse, space);
        }
        free(space);
    }
    return failed;
}
