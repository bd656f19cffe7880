// Multiplies float32 rows by weights that are widened as they are read. The maths is float32.
//
// The weights are in panels, two vectors wide, and a tile of rows by one panel stays in registers.
// The compiler is told their type, as one of BFLOAT16, FLOAT16 and FLOAT32.

#include <string.h>

#include "lanes.h"
#include "team.h"

enum { TILE_ROWS = LANES == 16 ? 8 : 6 };  // their sums must fit the registers
enum {
    PANEL_COLUMNS = 2 * LANES,
    BAND_ROWS = 96
};  // a band of rows stays in the cache while the panels pass
enum { LEAST_TASK_WORK = 1 << 15, PREFETCH_BYTES = 2048 };

// A line is one row of a panel.
#if defined(BFLOAT16)
typedef VECTOR(uint32_t, LANES) Line;  // each word has a column of the left half, and one of the right
#define LEFT(line) ((Floats)((line) << 16))
#define RIGHT(line) ((Floats)((line) & 0xffff0000))
#elif defined(FLOAT32)
typedef struct {
    Floats left, right;
} Line;
#define LEFT(line) (line).left
#define RIGHT(line) (line).right
#elif LANES == 16
#include <immintrin.h>
typedef struct {
    __m256i_u left, right;
} Line;
#define LEFT(line) _mm512_cvtph_ps((line).left)
#define RIGHT(line) _mm512_cvtph_ps((line).right)
#elif LANES == 8
#include <immintrin.h>
typedef struct {
    __m128i_u left, right;
} Line;
#define LEFT(line) _mm256_cvtph_ps((line).left)
#define RIGHT(line) _mm256_cvtph_ps((line).right)
#else
#error "float16 weights need AVX2"
#endif

const int64_t lanes = LANES;

typedef struct {
    const Line *panels;
    const float *inputs;
    float *out;
    int64_t rows, depth, columns, panels_a_task, tasks_a_band;
} Product;

// Meanwhile it fetches weights that come later.
INLINED void tile(const Product *product, int64_t panel, int64_t first_row, int rows, const char *coming,
                  int64_t coming_stride) {
    int64_t depth = product->depth, column = panel * PANEL_COLUMNS;
    const Line *weights = product->panels + panel * depth;
    const float *inputs = product->inputs + first_row * depth;
    Floats lefts[TILE_ROWS] = {0}, rights[TILE_ROWS] = {0};
    for (int64_t i = 0; i < depth; i++) {
        __builtin_prefetch(coming + i * coming_stride, 0, 2);
        Floats left = LEFT(weights[i]), right = RIGHT(weights[i]);
        EACH(row, rows) {
            lefts[row] += left * inputs[row * depth + i];
            rights[row] += right * inputs[row * depth + i];
        }
    }
    EACH(row, rows) {
        Floats sums[] = {lefts[row], rights[row]};
        float *out = product->out + (first_row + row) * product->columns + column;
        if (column + PANEL_COLUMNS <= product->columns)
            memcpy(out, sums, sizeof sums);
        else
            memcpy(out, sums, sizeof(float) * (product->columns - column));
    }
}

static inline int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t parts(int64_t whole, int64_t part) {
    return (whole + part - 1) / part;
}

#define TILE_OF(rows)                                              \
    if (rows <= TILE_ROWS && rows == least(stop - row, TILE_ROWS)) \
        tile(product, panel, row, rows, coming, stride)

static void multiply_panel(const Product *product, int64_t panel, int64_t row, int64_t stop) {
    // A lone tile runs just behind the memory. Several tiles each fetch a part of the next panel.
    int64_t tiles = parts(stop - row, TILE_ROWS), stride = sizeof(Line) / tiles;
    const char *coming = (const char *)(product->panels + panel * product->depth);
    coming += tiles == 1 ? PREFETCH_BYTES : product->depth * sizeof(Line);
    for (; row < stop; row += TILE_ROWS, coming += stride * product->depth) {
        TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4); TILE_OF(5); TILE_OF(6); TILE_OF(7); TILE_OF(8);
    }
}

static void multiply_panels(const void *job, int64_t index) {
    const Product *product = job;
    int64_t row = index / product->tasks_a_band * BAND_ROWS;
    int64_t first = index % product->tasks_a_band * product->panels_a_task;
    int64_t stop = least(first + product->panels_a_task, parts(product->columns, PANEL_COLUMNS));
    for (int64_t panel = first; panel < stop; panel++)
        multiply_panel(product, panel, row, least(row + BAND_ROWS, product->rows));
}

void multiply(const Line *panels, const float *inputs, float *out, int64_t rows, int64_t depth,
              int64_t columns) {
    int64_t panels_a_task = parts(LEAST_TASK_WORK, rows * depth * PANEL_COLUMNS);
    int64_t tasks_a_band = parts(columns, panels_a_task * PANEL_COLUMNS);
    Product product = {panels, inputs, out, rows, depth, columns, panels_a_task, tasks_a_band};
    run_tasks(multiply_panels, &product, tasks_a_band * parts(rows, BAND_ROWS));
}
