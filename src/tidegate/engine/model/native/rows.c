// The norms and the gate, each in one pass over a row.

#include "maths.h"
#include "team.h"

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
