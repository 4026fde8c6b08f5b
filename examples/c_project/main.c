/* Usage: heat [SIZE [STEPS]] */
#include <stdio.h>
#include <stdlib.h>

#include "diffuse.h"
#include "spread.h"

int main(int argc, char **argv)
{
    const size_t n = argc > 1 ? strtoul(argv[1], NULL, 10) : 500;
    const int steps = argc > 2 ? atoi(argv[2]) : 50;
    double *u = calloc(n * n, sizeof *u), *spare = calloc(n * n, sizeof *spare);
    double *mean = calloc(n, sizeof *mean), *deviation = calloc(n, sizeof *deviation);
    if (n < 8 || !u || !spare || !mean || !deviation) {
        fputs("heat: the size must be at least 8, and fit in memory\n", stderr);
        return 1;
    }
    for (size_t j = n / 4; j < n / 2; j++) u[j] = spare[j] = 100;

    diffuse(steps, n, u, spare);
    const int status = spread((int64_t)n, (int64_t)n, u, mean, deviation);
    for (size_t i = 0; i < 8 && !status; i++) printf("row %zu: %.6f +- %.6f\n", i, mean[i], deviation[i]);

    free(u), free(spare), free(mean), free(deviation);
    return status;
}
