// Attention that reads the paged cache where it lies. HEAD_DIM and BLOCK_SIZE come from the compiler.

#include <string.h>

#include "lanes.h"
#include "maths.h"
#include "team.h"

// A block's scores are so many vectors. A head's values are read in the widest vectors that divide them, and
// in as many at once as divide them too.
enum { SCORE_PARTS = BLOCK_SIZE / LANES, VALUE_LANES = HEAD_DIM % LANES ? HEAD_DIM & -HEAD_DIM : LANES };
enum { VALUE_PARTS = HEAD_DIM / VALUE_LANES, PARTS_AT_ONCE = VALUE_PARTS % 2 ? 1 : VALUE_PARTS % 4 ? 2 : 4 };
enum { RUN_TOKENS = LANES == 16 ? 6 : LANES == 8 ? 3 : 2 };  // their sums must fit the registers
typedef VECTOR(float, VALUE_LANES) Values;

const int64_t run_tokens = RUN_TOKENS;

// Some consecutive tokens of one sequence, which are attended together.
typedef struct {
    int64_t first_token, tokens, table;
} Run;

typedef struct {
    int64_t token_count, run_count;
    const int64_t *positions, *blocks;  // of each token
    const Run *runs;
    const int64_t *tables;          // the blocks of all sequences, end to end
    const float *cos, *signed_sin;  // [token, HEAD_DIM]
} Step;

typedef struct {
    int64_t heads, kv_heads, window;  // a window of 0 is none
    float scale, epsilon;
    const float *query_norm, *key_norm;  // or NULL
    float *keys;                         // [block, head, HEAD_DIM, BLOCK_SIZE]
    float *values;                       // [block, head, BLOCK_SIZE, HEAD_DIM]
} Attention;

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

// One query's softmax so far. It goes block by block, and is rescaled when a higher score turns up.
typedef struct {
    float highest, totals[BLOCK_SIZE], weights[BLOCK_SIZE];
    Values sums[VALUE_PARTS];
} Softmax;

// Meanwhile it fetches the block's values.
INLINED void score(const float *const *queries, const Floats *keys, const float *values, Softmax *rows,
                   int count) {
    Floats scores[RUN_TOKENS][SCORE_PARTS] = {0};
    for (int i = 0; i < HEAD_DIM; i++, keys += SCORE_PARTS, values += BLOCK_SIZE) {
        EACH(line, BLOCK_SIZE / 16) __builtin_prefetch(values + 16 * line);
        EACH(row, count) {
            EACH(part, SCORE_PARTS) scores[row][part] += queries[row][i] * keys[part];
        }
    }
    EACH(row, count) {
        EACH(part, SCORE_PARTS) ((Floats *)rows[row].weights)[part] = scores[row][part];
    }
}

// Turns a block's scores into weights. Those outside `first` and `last` are hidden from this query.
INLINED void weigh(Softmax *row, int first, int last) {
    float highest = row->highest;
    int is_higher = 0;
#pragma omp simd reduction(| : is_higher)
    for (int slot = 0; slot < BLOCK_SIZE; slot++)
        is_higher |= (slot >= first) & (slot < last) & (row->weights[slot] > highest);
    if (is_higher) {
        for (int slot = first; slot < last; slot++)
            highest = row->weights[slot] > highest ? row->weights[slot] : highest;
        float fading = exponential(row->highest - highest);
        for (int slot = 0; slot < BLOCK_SIZE; slot++) row->totals[slot] *= fading;
        for (int part = 0; part < VALUE_PARTS; part++) row->sums[part] *= fading;
        row->highest = highest;
    }
#pragma omp simd
    for (int slot = 0; slot < BLOCK_SIZE; slot++) {
        float weight = exponential(row->weights[slot] - highest);
        row->totals[slot] += row->weights[slot] = (slot >= first) & (slot < last) ? weight : 0;
    }
}

INLINED void add_values(const Values *values, int slots, Softmax *rows, int count) {
    for (int from = 0; from < VALUE_PARTS; from += PARTS_AT_ONCE) {
        Values sums[RUN_TOKENS][PARTS_AT_ONCE] = {0};
        for (int slot = 0; slot < slots; slot++) {
            const Values *value = values + slot * VALUE_PARTS + from;
            EACH(row, count) {
                float weight = rows[row].weights[slot];
                EACH(part, PARTS_AT_ONCE) sums[row][part] += weight * value[part];
            }
        }
        EACH(row, count) {
            EACH(part, PARTS_AT_ONCE) rows[row].sums[from + part] += sums[row][part];
        }
    }
}

static inline int slot_of(int64_t position, int64_t block_start) {
    int64_t slot = position - block_start;
    return slot < 0 ? 0 : slot < BLOCK_SIZE ? slot : BLOCK_SIZE;
}

// It works on `count` queries, and repeats the run's last one if that has fewer.
INLINED void attend(const Heads *all, Run run, int64_t head, int64_t kv_head, int count) {
    const Attention *layer = all->layer;
    const float *queries[RUN_TOKENS];
    int64_t starts[RUN_TOKENS], stops[RUN_TOKENS];
    Softmax rows[RUN_TOKENS];
    for (int row = 0; row < count; row++) {
        int64_t token = run.first_token + (row < run.tokens ? row : run.tokens - 1);
        queries[row] = heads_of(all, token) + head * HEAD_DIM;
        stops[row] = all->step->positions[token] + 1;
        starts[row] = layer->window && stops[row] > layer->window ? stops[row] - layer->window : 0;
        rows[row] = (Softmax){.highest = -INFINITY};
    }
    for (int64_t at = starts[0] - starts[0] % BLOCK_SIZE; at < stops[count - 1]; at += BLOCK_SIZE) {
        int64_t block = all->step->tables[run.table + at / BLOCK_SIZE];
        int64_t tile = (block * layer->kv_heads + kv_head) * HEAD_DIM * BLOCK_SIZE;
        score(queries, (const Floats *)(layer->keys + tile), layer->values + tile, rows, count);
        for (int row = 0; row < count; row++)
            weigh(rows + row, slot_of(starts[row], at), slot_of(stops[row], at));
        add_values((const Values *)(layer->values + tile), slot_of(stops[count - 1], at), rows, count);
    }
    for (int row = 0; row < run.tokens && row < count; row++) {
        float total = 0;
        for (int slot = 0; slot < BLOCK_SIZE; slot++) total += rows[row].totals[slot];
        Values *out = (Values *)(all->out + ((run.first_token + row) * layer->heads + head) * HEAD_DIM);
        for (int part = 0; part < VALUE_PARTS; part++) out[part] = rows[row].sums[part] / total;
    }
}

// Tasks that follow each other read the same keys: those of one group of heads, and of a shared prefix.
static void attend_run(const void *job, int64_t index) {
    const Heads *all = job;
    int64_t group = all->layer->heads / all->layer->kv_heads, runs = all->step->run_count;
    int64_t kv_head = index / group / runs, head = kv_head * group + index % group;
    Run run = all->step->runs[index / group % runs];
    if (run.tokens == 1)
        attend(all, run, head, kv_head, 1);
    else
        attend(all, run, head, kv_head, RUN_TOKENS);
}

// All tokens are stored first, so that spans can share new blocks.
void store_and_attend(const Attention *layer, const Step *step, float *heads, float *out) {
    Heads all = {layer, step, heads, out};
    run_tasks(rotate_and_store, &all, step->token_count);
    run_tasks(attend_run, &all, step->run_count * layer->heads);
}
