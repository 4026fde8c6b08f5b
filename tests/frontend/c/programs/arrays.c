/* The ways in which C spells an array. A case whose name ends in _declined must run the original. */
#include "harness.h"

#ifndef N
#define N 40
#endif
#define AT(i, j) ((i) * (N + 2) + (j))
#define RADIUS 1

typedef struct { double x, y; int tag; } point;
struct matrix { size_t rows, columns; double *data; };
static double grid[N][N + 1], total;
static const int offsets[] = {-1, 0, 2};

static double globals(void)
{
    for (int i = 0; i < N; i++) grid[i][0] = i;
#pragma scop
    for (int i = 0; i < N; i++)
        for (int j = 1; j <= N; j++) {
            grid[i][j] = grid[i][j - 1] / 2 + a[AT(i, j)] + a[AT(i + 1, j - 1)];
            total += grid[i][j];
        }
#pragma endscop
    return total;
}

static void column_major(int m, int n, int k, const double *x, int ldx, const double *y, int ldy, double *z, int ldz)
{
#pragma scop
    for (int j = 0; j < n; j++)
        for (int l = 0; l < k; l++)
            for (int i = 0; i < m; i++) z[i + j * ldz] += x[i + l * ldx] * *(y + l + j * ldy);
#pragma endscop
}

static void halo(unsigned nz, unsigned ny, unsigned nx, const float *u, float *v)
{
#pragma scop
    for (unsigned z = 1; z <= nz; z++)
        for (unsigned y = 1; y <= ny; y++)
            for (unsigned x = 1; x <= nx; x++) {
                unsigned at = (z * (ny + 2) + y) * (nx + 2) + x;
                v[at] = u[at - 1] + u[at + 1] + u[at - (nx + 2)] + u[at + (nx + 2) * (ny + 2)];
            }
#pragma endscop
}

static void interior(int n, int ld, const double *u, double *v)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < n; j++) v[i * n + n - 1 - j] = u[(i - 1) * ld + j] + u[i * ld + j - 1];
        v[i * n] += b[i];
    }
#pragma endscop
}

static void convolve(int h, int w, const float *in, float *out)
{
#pragma scop
    const float weights[3][3] = {{1, 2, 1}, {2, 4}, {1, 2, 1}};
    for (int p = 0; p < h * w; p++) {
        int y = p / w, x = p % w;
        float sum = 0;
        for (int dy = -RADIUS; dy <= RADIUS; dy++)
            for (int dx = -RADIUS; dx <= RADIUS; dx++)
                if (y + dy >= 0 && y + dy < h && x + dx >= 0 && x + dx < w)
                    sum += weights[dy + RADIUS][dx + RADIUS] * in[(y + dy) * w + x + dx];
        out[p] = sum;
    }
#pragma endscop
}

static void records(int n, point *p, double (*force)[3])
{
#pragma scop
    for (int i = 0; i < n; i++) {
        double f[3] = {0};
        for (int j = 0; j < n; j++) {
            const point *other = &p[j];
            f[0] += other->x - p[i].x;
            f[1] += other->y * p[i].y;
        }
        for (int d = 0; d < 3; d++) force[i][d] = f[d];
        p[i].tag = i;
    }
#pragma endscop
}

static void members(const struct matrix *x, struct matrix y)
{
#pragma scop
    for (size_t i = 0; i < x->rows; i++)
        for (size_t j = 0; j < x->columns; j++) y.data[j * y.columns + i] = x->data[i * x->columns + j];
#pragma endscop
}

static void rows(int n, double **x, double *const y[])
{
#pragma scop
    for (int i = 1; i < n; i++)
        for (int j = 0; j < n; j++) y[i][j] += x[i - 1][j];
#pragma endscop
}

static void sparse(size_t n, const int *starts, const int *columns, const double *values, const double *x, double *y)
{
#pragma scop
    for (size_t i = 0; i < n; i++) {
        y[i] = 0;
        for (int k = starts[i]; k < starts[i + 1]; k++) y[i] += values[k] * x[columns[k]];
    }
#pragma endscop
}

static void irregular(int n, const unsigned char *restrict in, int *restrict counts, double *packed)
{
#pragma scop
    for (int i = 0; i < n * n; i++) counts[in[i]]++;
    for (int i = 0; i < n; i++)
        for (int j = 0; j <= i; j++) packed[i * (i + 1) / 2 + j] += a[i + 1 + offsets[j % 3]];
#pragma endscop
}

static void shifted(int n, int k, const double *x, double *y, double *sum)
{
#pragma scop
    double scratch[n];
    for (int i = 0; i < n; i++) scratch[i] = x[i - k] + x[i - 1];
    for (int i = 0; i < n; i++) *sum += y[i] = scratch[n - 1 - i];
#pragma endscop
}

static void bins(int n, const double *x, int *counts)
{
    static int bin;
#pragma scop
    for (int i = 0; i < n; i++) {
        bin += x[i] > 0;
        counts[bin + ib[i]]++;
    }
#pragma endscop
}

static void knapsack(int n, int capacity, const int *weights, int *best)
{
#pragma scop
    for (int i = 0; i < n; i++)
        for (int room = capacity; room >= weights[i]; room--)
            if (best[room - weights[i]] + i > best[room]) best[room] = best[room - weights[i]] + i;
#pragma endscop
}

static void until_settled(int n, const int *from, double *x, double *y)
{
    double change = 1;
#pragma scop
    while (change > 1e-3) {
        change = 0;
        for (int i = 0; i < n; i++) y[i] = 1 + x[from[i]] / 2;
        for (int i = 0; i < n; i++) change += (y[i] - x[i]) * (y[i] - x[i]), x[i] = y[i];
    }
#pragma endscop
}

#define DECLINED(name, ...) (reset(), name(__VA_ARGS__), report(#name "_declined", total))

int main(void)
{
    double *first[50], *second[50];
    int starts[51];
    for (int i = 0; i < 50; i++) first[i] = a + 60 * i, second[i] = b + 55 * i;
    for (int i = 0; i < 51; i++) starts[i] = i * i / 4;
    VALUE(globals, );
    RUN(column_major, 61, 45, 50, a, 64, b, 50, c, 70);
    DECLINED(column_major, 20, 20, 20, a, 20, b, 20, c, 10);
    DECLINED(column_major, 20, 20, 20, a, 20, b, 20, a + 399, 20);
    RUN(column_major, 20, 20, 20, a, 20, a, 20, a + 400, 20);
    RUN(halo, 9, 12, 21, fa, fb);
    RUN(interior, 30, 32, a + 33, c);
    DECLINED(interior, 30, 32, a + 33, b);
    RUN(convolve, 17, 40, fa, fb);
    point *points = calloc(30, sizeof *points);
    for (int i = 0; i < 30; i++) points[i].x = i, points[i].y = i % 4;
    RUN(records, 30, points, (void *)c);
    printf("tag %d\n", points[29].tag);
    free(points);
    RUN(members, &(struct matrix){20, 30, a}, (struct matrix){30, 20, b});
    RUN(rows, 50, first, second);
    DECLINED(rows, 50, first, first);
    second[7] = c;
    DECLINED(rows, 50, first, second);
    RUN(sparse, 50, starts, ib, a, b, c);
    RUN(sparse, 50, starts, ib, a, b, b + 32);
    DECLINED(sparse, 50, starts, ib, a, b, b + 31);
    RUN(irregular, 60, bytes, ia, b);
    RUN(bins, 99, a, ia);
    RUN(knapsack, 20, 99, ib + 100, ib);
    DECLINED(knapsack, 20, 100, ib + 100, ib);
    RUN(until_settled, 40, ib, a, b);
    RUN(shifted, 50, 20, a + 20, b, &total);
    DECLINED(shifted, 50, 20, a + 20, b, b + 7);
    DECLINED(shifted, 50, 20, a + 69, a, &total);
    return 0;
}
