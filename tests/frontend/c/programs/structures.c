/* Structures as values, pointers as values, and memory that a region manages. */
#include <string.h>

#include "harness.h"

#define LENGTH(x) (sizeof(x) / sizeof((x)[0]))
#define SWAP(x, y) do { double kept = x; x = y; y = kept; } while (0)

typedef struct { double re, im; } number;
typedef struct { int rows, columns; float *values; } matrix;
typedef enum { NEAREST, LINEAR = 20 } mode;
static double table[7][90], copy[7][90];

static number times(number p, number q) { return (number){p.re * q.re - p.im * q.im, .im = p.re * q.im + p.im * q.re}; }
static void accumulate(number *sum, const number *term) { sum->re += term->re, sum->im += term->im; }
static float get(matrix m, int i, int j) { return m.values[i * m.columns + j]; }
static float *at(const matrix *m, int i, int j) { return &m->values[i * m->columns + j]; }
static void split(double v, int *whole, double *rest) { *whole = (int)v, *rest = v - *whole; }

static void values(int n, number *x)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        number sum = {0}, z = x[i];
        for (int k = 0; k < 3; k++) {
            accumulate(&sum, &z);
            z = times(z, x[i]);
        }
        x[i] = times(sum, sum);
        x[i].im += times(z, z).re;
    }
#pragma endscop
}

static void accessors(matrix from, matrix to)
{
#pragma scop
    for (int i = 0; i < from.rows; i++)
        for (int j = 0; j < from.columns; j++) *at(&to, j, i) = get(from, i, j);
#pragma endscop
}

static int results_by_pointer(int n, mode how, double *x)
{
    int whole = 0;
#pragma scop
    for (int i = 0; i < n; i++) {
        double rest;
        split(10 * b[i], &whole, &rest);
        x[i] = how == LINEAR ? (1 - rest) * c[whole] + rest * c[whole + 1] : c[whole];
    }
#pragma endscop
    return whole;
}

static void optional(double *begin, double *end, const double *bias)
{
#pragma scop
    for (double *p = begin; p < end; ++p) *p = 2 * *p + (bias != NULL ? bias[p - begin] : 1);
#pragma endscop
}

static void scratch(int n, double *x)
{
#pragma scop
    double *reversed = (double *)malloc(n * sizeof *reversed);
    int *zeros = calloc(n, sizeof(int));
    for (int i = 0; i < n; i++) reversed[i] = x[n - 1 - i] + zeros[i];
    for (int i = 0; i < n / 2; i++) SWAP(reversed[2 * i], reversed[2 * i + 1]);
    memcpy(x, reversed, n * sizeof(double));
    free(reversed);
    free(zeros);
#pragma endscop
}

static void whole_arrays(void)
{
    table[1][1] = copy[6][89] = 3;
#pragma scop
    memset(table, 0, sizeof table);
    for (size_t i = 0; i < LENGTH(table); i++) table[i][i] = i;
    memcpy(copy, table, 5 * sizeof table[0]);
    for (size_t i = 0; i < LENGTH(copy); i++)
        for (size_t j = 0; j < LENGTH(copy[0]); j++) a[j] += copy[i][j];
#pragma endscop
}

int main(void)
{
    number *numbers = calloc(50, sizeof *numbers);
    for (int i = 0; i < 50; i++) numbers[i] = (number){i / 50.0, 0.3};
    values(50, numbers);
    printf("values %e %e\n", numbers[7].re, numbers[49].im);
    free(numbers);
    RUN(accessors, (matrix){20, 30, fa}, (matrix){30, 20, fb});
    VALUE(results_by_pointer, 50, LINEAR, a);
    RUN(optional, a, a + 70, b);
    RUN(optional, a, a + 70, NULL);
    RUN(scratch, 51, a);
    RUN(whole_arrays, );
    return 0;
}
