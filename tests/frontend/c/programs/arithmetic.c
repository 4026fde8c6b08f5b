/* Promotion, truncation, wrapping, side effects and the C library. */
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "harness.h"

#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"

#define GAIN 0.75f
typedef unsigned char pixel;
static int calls;

static inline pixel clamp(int v) { return v < 0 ? 0 : v > 255 ? 255 : v; }
static float square(float v) { return v * v; }
static double counted(double v) { calls++; return v; }

static double dot(int n, const double *x, const double *y)
{
    double sum = 0;
    for (int i = 0; i < n; i++) sum += x[i] * y[i];
    return sum;
}

static void division(int n, int *x, int *y)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        y[i] = x[i] / 7 + x[i] % 5 + (i - 20) / 3 + (i - 20) % 4 + (x[i] >> 2) + ((i - 20) >> 1) + ((i - 20) & 7);
        x[i] = -x[i] / (y[i] | 1) + ~i + !x[i] + 'a' + 010 + 0x1F;
    }
#pragma endscop
}

static uint64_t wrapping(unsigned n, uint64_t seed, int *x, double *y)
{
    uint32_t hash = 2166136261u;
#pragma scop
    for (unsigned i = 0; i < n; i++) {
        hash = (hash ^ (uint32_t)x[i]) * 16777619u;
        seed = seed * 6364136223846793005ull + i;
        y[i] = (i - 5) / 2 + (i - 5 < 10) + (-1 < i) + (double)(i * 2654435761u >> 8) + (x[i] < 0u);
        x[i] = (int)((i - 1) % n) + (signed char)(i * 9) + (short)(i * 1000);
    }
#pragma endscop
    return (seed >> 40) + hash;
}

static void narrow(int n, pixel *restrict p, const int *restrict x)
{
#pragma scop
    for (int i = 1; i < n; i++) {
        p[i] += p[i - 1] * 3;
        p[n + i] = clamp(p[i] + x[i]);
        p[2 * n + i] = (p[i] + p[n + i] + 1) >> 1;
        p[3 * n + i] *= 0.5;
        bool odd = p[i] & 2;
        p[4 * n + i] = odd + odd;
    }
#pragma endscop
}

static void precision(int n, float *x, float *y, double *z)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        y[i] = x[i] * 0.1 + x[i] * 0.1f * GAIN + square(square(x[i]) / 3) + 1 / 2 + (float)i / n;
        z[i] = x[i] / 3 + (int)(z[i] * 10) + sqrtf(x[i]) + sizeof(float) + 0x1p-3;
    }
#pragma endscop
}

static int side_effects(int n, double *x, double *y, int *z)
{
    int k = 0, m;
#pragma scop
    for (int i = 0; i < n; i++) {
        x[i] = y[i] = z[i] = x[i] * 10;
        m = (k++, z[i] > 0 && k++ > 3) || (z[i] -= 2) > 0;
        y[i] += m ? counted(x[i]) : z[i]++;
        y[i] += i > 0 && x[i - 1] > 0;
    }
#pragma endscop
    return 1000 * k + calls;
}

static double library(int n, double *x, double *y, int *z)
{
    double least = DBL_MAX, most = -INFINITY;
#pragma scop
    memset(z, 0, n * sizeof(int));
    memcpy(y + n, x, sizeof *x * n);
    for (int i = 0; i < n; i++) {
        y[i] = exp(-fabs(x[i])) + pow(y[i], 1.5) + atan2(x[i], M_PI) + floor(x[i]) + fmod(x[i], 0.3) + cos(i);
        z[i] += abs(i - 9) + (int)lround(x[i] * 9) + isnan(x[i]) + isinf(x[i]);
        least = fmin(least, x[i]);
        if (x[i] > most) most = x[i];
    }
#pragma endscop
    return least + 2 * most;
}

static double extremes(int n, double top, double *x)
{
    double bottom;
    x[0] = x[n / 2] = NAN;
#pragma scop
    bottom = x[0];
    for (int i = 0; i < n; i++) top = fmax(x[i], top), bottom = fmin(bottom, x[i]);
#pragma endscop
    x[0] = x[n / 2] = 0;
    return n > 1 ? top - 2 * bottom : isnan(top) + 2 * isnan(bottom);
}

static double extremes_declined(int n, double *x) { return extremes(n, NAN, x); }

static void helper_with_loop(int n, int m, const double *w, const double *x, double *y)
{
#pragma scop
    for (int i = 0; i < n; i++) y[i] = dot(m, &w[i * m], x);
#pragma endscop
}

int main(void)
{
    for (int n = 1; n < 200; n += 93) {
        RUN(division, n, ia, ib);
        VALUE(wrapping, (unsigned)n, ~(uint64_t)0 - 5, ia, a);
        RUN(narrow, n, bytes, ia);
        RUN(precision, n, fa, fb, a);
        VALUE(side_effects, n, a, b, ia);
        VALUE(library, n, a, b, ia);
        VALUE(extremes, n, -5, a);
        VALUE(extremes_declined, n, a);
        RUN(helper_with_loop, n, 37, a, b, c);
    }
    return 0;
}
