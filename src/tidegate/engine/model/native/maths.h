#include <math.h>
#include <stdint.h>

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
