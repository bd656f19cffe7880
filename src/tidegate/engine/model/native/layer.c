// The small operations of a decoder layer, fused, in float32. HEAD_DIM and BLOCK_SIZE come from the compiler.

#include <math.h>
#include <string.h>

#include "lanes.h"
#include "team.h"

// A step's tokens. The first `decoding` of them are each the only one of their sequence.
typedef struct {
    int64_t tokens, decoding, table_width;
    const int64_t *positions, *blocks;  // of each token
    const int64_t *tables;              // [decoding, table_width]: each sequence's blocks
    const float *cos, *signed_sin;      // [tokens, HEAD_DIM]
} Step;

typedef struct {
    int64_t heads, kv_heads, window;  // a window of 0 is none
    float scale, epsilon;
    const float *query_norm, *key_norm;  // or NULL
    float *keys;                         // [block, head, HEAD_DIM, BLOCK_SIZE]
    float *values;                       // [block, head, BLOCK_SIZE, HEAD_DIM]
} Attention;

// expf is a call, which keeps a loop from being vectorized. This is within 2e-7 of it from -60 to 60, and
// stays there, so that nothing becomes denormal.
static inline float exponential(float x) {
    x = x < -60.f ? -60.f : x > 60.f ? 60.f : x;
    const float rounder = 0x1.8p23f;
    float twos = (x * 1.44269504f + rounder) - rounder;
    float r = x - twos * 0x1.62e4p-1f - twos * 0x1.7f7d1cp-20f;  // less so many times ln 2, in two parts
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r / 720.f)))));
    union {
        int32_t bits;
        float value;
    } power = {((int32_t)twos + 127) << 23};
    return series * power.value;
}

static inline void normalize(const float *row, const float *weight, float *out, int64_t width,
                             float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += row[i] * row[i];
    float scale = 1 / sqrtf(squares / width + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) out[i] = row[i] * scale * weight[i];
}

typedef struct {
    float *hidden;
    const float *update, *weight;
    float *out;
    int64_t width;
    float epsilon;
} Norm;

static void add_and_norm_row(const void *job, int64_t row) {
    const Norm *norm = job;
    float *sum = norm->hidden + row * norm->width;
    if (norm->update) {
#pragma omp simd
        for (int64_t i = 0; i < norm->width; i++) sum[i] += norm->update[row * norm->width + i];
    }
    normalize(sum, norm->weight, norm->out + row * norm->width, norm->width, norm->epsilon);
}

// Adds `update`, if there is one, to `hidden` in place, and writes the RMS norm of the sum.
void add_and_norm(float *hidden, const float *update, const float *weight, float *out, int64_t rows,
                  int64_t width, float epsilon) {
    run_tasks(add_and_norm_row, &(Norm){hidden, update, weight, out, width, epsilon}, rows);
}

typedef struct {
    const float *halves;
    float *out;
    int64_t width;
} Gate;

static void gate_row(const void *job, int64_t row) {
    Gate gate = *(const Gate *)job;
    const float *gates = gate.halves + 2 * row * gate.width, *ups = gates + gate.width;
#pragma omp simd
    for (int64_t i = 0; i < gate.width; i++)
        gate.out[row * gate.width + i] = ups[i] * gates[i] / (1 + exponential(-gates[i]));
}

// Each row has the gate's half and then the other. It writes SiLU of the first times the second.
void gate(const float *halves, float *out, int64_t rows, int64_t width) {
    run_tasks(gate_row, &(Gate){halves, out, width}, rows);
}

static inline void rotate(float *head, const float *cos, const float *signed_sin, float scale) {
    enum { HALF = HEAD_DIM / 2 };
#pragma omp simd
    for (int i = 0; i < HALF; i++) {
        float low = head[i], high = head[HALF + i];
        head[i] = (low * cos[i] + high * signed_sin[i]) * scale;
        head[HALF + i] = (high * cos[HALF + i] + low * signed_sin[HALF + i]) * scale;
    }
}

// `heads` has each token's queries, keys and values.
typedef struct {
    const Attention *layer;
    const Step *step;
    float *heads, *out;
} Heads;

static inline float *heads_of(const Heads *all, int64_t token) {
    return all->heads + token * (all->layer->heads + 2 * all->layer->kv_heads) * HEAD_DIM;
}

// Rotates one token's queries and keys in place, and puts its keys and values in the cache.
static void rotate_and_store(const void *job, int64_t token) {
    const Attention *layer = ((const Heads *)job)->layer;
    const Step *step = ((const Heads *)job)->step;
    float *heads = heads_of(job, token);
    const float *cos = step->cos + token * HEAD_DIM, *signed_sin = step->signed_sin + token * HEAD_DIM;
    for (int64_t head = 0; head < layer->heads + layer->kv_heads; head++) {
        float *row = heads + head * HEAD_DIM;
        const float *norm = head < layer->heads ? layer->query_norm : layer->key_norm;
        if (norm) normalize(row, norm, row, HEAD_DIM, layer->epsilon);
        rotate(row, cos, signed_sin, head < layer->heads ? layer->scale : 1);
    }
    int64_t slot = step->positions[token] % BLOCK_SIZE;
    for (int64_t head = 0; head < layer->kv_heads; head++) {
        int64_t tile = (step->blocks[token] * layer->kv_heads + head) * HEAD_DIM * BLOCK_SIZE;
        const float *key = heads + (layer->heads + head) * HEAD_DIM;
        const float *value = key + layer->kv_heads * HEAD_DIM;
        for (int i = 0; i < HEAD_DIM; i++) layer->keys[tile + i * BLOCK_SIZE + slot] = key[i];
        memcpy(layer->values + tile + slot * HEAD_DIM, value, sizeof(float) * HEAD_DIM);
    }
}

// A head's values, in the widest vectors that divide them.
enum { VALUE_LANES = HEAD_DIM % LANES ? HEAD_DIM & -HEAD_DIM : LANES, VALUE_PARTS = HEAD_DIM / VALUE_LANES };
enum { SCORE_PARTS = BLOCK_SIZE / LANES };
typedef VECTOR(float, VALUE_LANES) Values;

static inline void score_block(const float *query, const Floats *keys, const float *values, Floats *scores) {
    // Two sums, so that one need not wait for the other. Meanwhile the block's values are fetched.
    Floats evens[SCORE_PARTS] = {0}, odds[SCORE_PARTS] = {0};
    for (int i = 0; i < HEAD_DIM; i += 2) {
        UNROLLED for (int line = 0; line < 2 * BLOCK_SIZE; line += 16)
            __builtin_prefetch(values + i * BLOCK_SIZE + line);
        UNROLLED for (int part = 0; part < SCORE_PARTS; part++) {
            evens[part] += query[i] * keys[i * SCORE_PARTS + part];
            odds[part] += query[i + 1] * keys[(i + 1) * SCORE_PARTS + part];
        }
    }
    UNROLLED for (int part = 0; part < SCORE_PARTS; part++) scores[part] = evens[part] + odds[part];
}

// One head of one decoding token. The softmax goes block by block, rescaled when a higher score turns up.
static void attend(const void *job, int64_t index) {
    const Heads *all = job;
    const Attention *layer = all->layer;
    const Step *step = all->step;
    // Tasks that follow each other read the same keys: those of one group of heads, and of a shared prefix.
    int64_t group = layer->heads / layer->kv_heads, token = index / group % step->decoding;
    int64_t kv_head = index / group / step->decoding, head = kv_head * group + index % group;
    const float *query = heads_of(all, token) + head * HEAD_DIM;

    int64_t stop = step->positions[token] + 1;
    int64_t start = layer->window && stop > layer->window ? stop - layer->window : 0;
    float highest = -INFINITY, totals[BLOCK_SIZE] = {0};
    Values sums[VALUE_PARTS] = {0};
    for (int64_t at = start - start % BLOCK_SIZE; at < stop; at += BLOCK_SIZE) {
        int64_t block = step->tables[token * step->table_width + at / BLOCK_SIZE];
        int64_t tile = (block * layer->kv_heads + kv_head) * HEAD_DIM * BLOCK_SIZE;
        int first = at < start ? start - at : 0, last = stop - at < BLOCK_SIZE ? stop - at : BLOCK_SIZE;
        float scores[BLOCK_SIZE], earlier = highest;
        score_block(query, (const Floats *)(layer->keys + tile), layer->values + tile, (Floats *)scores);
        for (int slot = 0; slot < first; slot++) scores[slot] = -INFINITY;
        for (int slot = last; slot < BLOCK_SIZE; slot++) scores[slot] = -INFINITY;

        int is_higher = 0;
        for (int slot = 0; slot < BLOCK_SIZE; slot++) is_higher |= scores[slot] > highest;
        if (is_higher) {
            for (int slot = first; slot < last; slot++)
                highest = scores[slot] > highest ? scores[slot] : highest;
            float fading = exponential(earlier - highest);
            for (int slot = 0; slot < BLOCK_SIZE; slot++) totals[slot] *= fading;
            UNROLLED for (int part = 0; part < VALUE_PARTS; part++) sums[part] *= fading;
        }
#pragma omp simd
        for (int slot = 0; slot < BLOCK_SIZE; slot++)
            totals[slot] += scores[slot] = exponential(scores[slot] - highest);

        const Values *values = (const Values *)(layer->values + tile);
        for (int slot = first; slot < last; slot++) {
            const Values *value = values + slot * VALUE_PARTS;
            UNROLLED for (int part = 0; part < VALUE_PARTS; part++) sums[part] += scores[slot] * value[part];
        }
    }
    float total = 0;
    for (int slot = 0; slot < BLOCK_SIZE; slot++) total += totals[slot];
    Values *out = (Values *)(all->out + (token * layer->heads + head) * HEAD_DIM);
    UNROLLED for (int part = 0; part < VALUE_PARTS; part++) out[part] = sums[part] / total;
}

// All tokens are stored first, so that spans can share new blocks.
void store_and_decode(const Attention *layer, const Step *step, float *heads, float *out) {
    Heads all = {layer, step, heads, out};
    run_tasks(rotate_and_store, &all, step->tokens);
    run_tasks(attend, &all, step->decoding * layer->heads);
}
