#include "diffuse.h"

static double relaxed(const double *u, size_t at, size_t n)
{
    return 0.2 * (u[at] + u[at - 1] + u[at + 1] + u[at - n] + u[at + n]);
}

void diffuse(int steps, size_t n, double *u, double *spare)
{
#pragma scop
    for (int t = 0; t < steps; t++) {
        for (size_t i = 1; i < n - 1; i++)
            for (size_t j = 1; j < n - 1; j++)
                spare[i * n + j] = relaxed(u, i * n + j, n);
        for (size_t i = 1; i < n - 1; i++)
            for (size_t j = 1; j < n - 1; j++)
                u[i * n + j] = relaxed(spare, i * n + j, n);
    }
#pragma endscop
}
