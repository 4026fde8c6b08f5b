#include <stddef.h>

/* Advances the n x n plate `u` by 2 * steps time steps. `spare` has the same border. */
void diffuse(int steps, size_t n, double *u, double *spare);
