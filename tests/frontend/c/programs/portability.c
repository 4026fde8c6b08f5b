/* Regions that depend on the compiler's default standard, on its vector builtins and on the target. */
#include <math.h>
#include <stdbool.h>

#include "harness.h"

static void norms(int n, const double *x, const double *y, double *out)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        bool positive = x[i] > 0 ? true : false;
        out[i] = positive ? sqrt(x[i] * x[i] + y[i]) : floor(y[i]);
    }
#pragma endscop
}

static void product(int n, const double *x, const double *y, double *out)
{
#pragma omp parallel for
#pragma scop
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            for (int k = 0; k < n; k++)
                out[i * n + j] += x[i * n + k] * y[k * n + j];
#pragma endscop
}

static void plain_char(int n, const unsigned char *x, int *out)
{
#pragma scop
    for (int i = 0; i < n; i++)
        out[i] = (char)x[i];
#pragma endscop
}

int main(void)
{
    RUN(norms, 1001, a, b, c);
    RUN(product, 131, a, b, c);
    RUN(plain_char, 1001, bytes, ia);
    return 0;
}
