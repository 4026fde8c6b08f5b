/* The ways in which C spells a loop. */
#include "harness.h"

#define BLOCK 16
#define MIN(x, y) ((x) < (y) ? (x) : (y))

static int smaller(int x, int y)
{
    if (x < y) return x;
    return y;
}

static void strided(int n, double *x)
{
#pragma scop
    for (int i = 1; i <= n; i += 3) x[i] += x[i - 1];
    for (int i = n - 1; 0 <= i; i = i - 2) x[i] *= 2;
    for (long i = 0; i + 3 < n; i += 4) x[i + 3] -= x[i];
    for (int i = 0; i != n; ++i) x[i] += i % 3 - i / 5;
#pragma endscop
}

static void unsigned_down(size_t n, unsigned m, double *x)
{
#pragma scop
    for (size_t i = n; i-- > 0;) x[i] += x[i + 1];
    for (size_t i = n; i > 0; i--) x[i] -= x[i - 1];
    for (unsigned i = m - 1; i < m; i--) x[i] *= 0.5;
    for (size_t i = 1; i + 1 < n; i++) x[i] += x[i - 1] * 0.25;
#pragma endscop
}

static int counters_live_on(int n, int m, double *x)
{
    int i, j = -7;
    register int k;
#pragma scop
    for (i = 0; i < n; i++)
        for (j = i; j < m; j += 2) x[j] += i;
    for (k = n; k > 3; k -= 4) x[k] = 0;
#pragma endscop
    return 10000 * i + 100 * j + k;
}

static void unrolled_with_remainder(int n, const double *x, double *y)
{
    int i;
#pragma scop
    for (i = 0; i < n - 1; i += 2) {
        y[i] += x[i];
        y[i + 1] += x[i + 1];
    }
    for (; i < n; i++) y[i] -= x[i];
#pragma endscop
}

static void blocked(int n, int step, const double *x, double *y)
{
#pragma scop
    for (int ii = 0; ii < n; ii += BLOCK)
        for (int jj = 0; jj < n; jj += BLOCK)
            for (int i = ii; i < MIN(ii + BLOCK, n); i++)
                for (int j = jj; j < jj + BLOCK && j < n; j++) y[j * n + i] = x[i * n + j];
#pragma endscop
#pragma scop
    for (int ii = 0; ii < n; ii += step)
        for (int i = ii; i < smaller(ii + step, n); i++) y[i] += x[i] + ii;
#pragma endscop
}

static int whiles(int n, double *x, int *steps)
{
    int i = 0, total = 0;
#pragma scop
    while (i < n) {
        int value = i + 1, count = 0;
        while (value != 1) {
            value = value & 1 ? 3 * value + 1 : value >> 1;
            count++;
        }
        steps[i] = count;
        do {
            x[i] /= 2;
            total++;
        } while (x[i] > 0.1);
        i++;
    }
    while (n--) x[n] += 1;
#pragma endscop
    return total + i + n;
}

static int jumps(int n, double *x)
{
    int i, found = -1;
#pragma scop
    for (i = 0; i < n; i++) {
        if (i % 3 == 0) continue;
        double v = x[i];
        if (v < 0) {
            if (v < -0.5) continue;
            v = -v;
        }
        x[i] = v + 1;
    }
    for (i = 0; i < n; i++)
        if (x[i] > 3.9) {
            found = i;
            break;
        }
    for (int s = 1; s < n; s *= 2) x[s] += s;
#pragma endscop
    return 1000 * found + i;
}

static int running_index(int n, int m, const double *x, double *y)
{
    int k = 0, kept = 0;
#pragma scop
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) y[k++] = x[j] * x[i];
    for (int i = 0, j = n - 1; i < n / 2; i++, j--) {
        double t = y[i];
        y[i] = y[j];
        y[j] = t;
    }
    for (int i = 0; i < n; i++)
        if (x[i] > 0) kept++;
#pragma endscop
    return 1000 * k + kept;
}

static double walking_pointers(int n, int m, const double *x, double *y)
{
    double *out = y;
#pragma scop
    for (int i = 0; i < n; i++) {
        const double *row = x + i * m, *end = row + m;
        double sum = 0;
        for (const double *p = row; p != end; p++) sum += *p;
        *out++ = sum;
    }
#pragma endscop
    return (double)(out - y);
}

static double swapped(int steps, int n, double *u, double *v)
{
    double *spare;
#pragma scop
    for (int t = 0; t < steps; t++) {
        for (int i = 1; i < n - 1; i++) v[i] = (u[i - 1] + u[i] + u[i + 1]) / 3;
        spare = u;
        u = v;
        v = spare;
    }
    for (int i = 0; i < n; i++) u[i] += 1;
#pragma endscop
    return u[5] + 2 * v[5];
}

static int toggled(int steps, int n, double u[2][n], double *p, double *q)
{
    int now = 0;
#pragma scop
    now = 0;
    for (int t = 0; t < steps; t++) {
        for (int i = 1; i < n; i++) u[1 - now][i] = u[now][i - 1] + u[now][i] / 2;
        now = 1 - now;
    }
    for (int t = 0; t < steps; t++) {
        const double *from = t % 2 ? q : p;
        double *to = t % 2 ? p : q;
        for (int i = 1; i < n; i++) to[i] = from[i - 1] - from[i] / 2;
    }
#pragma endscop
    return now;
}

static double declares_for_later(int n, const double *x)
{
#pragma scop
    double sum = 0;
    const int half = n / 2;
    for (int i = 0; i < half; i++) sum += x[i];
#pragma endscop
    return sum + half;
}

static int bound_changes(int n, int *x)
{
#pragma scop
    for (int i = 0; i < n; i++)
        if (x[i] > 400) n -= 3;
    for (int i = 0; i < x[0]; i++) x[i] = 5;
    for (unsigned char i = 250; i != 4; i++) x[i] = -1;
#pragma endscop
    return n;
}

static void placed_without_braces(int n, double *x)
{
    if (n > 3)
#pragma scop
        for (int i = 0; i < n; i++) x[i] += i;
#pragma endscop
    else
        x[0] = 1;
    switch (n % 2) {
    case 1:
#pragma scop
        for (int i = 0; i < n; i++) x[i] *= 3;
#pragma endscop
        break;
    }
}

static int position(int n, int wanted)
{
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < 3; j++)
            if (ib[3 * i + j] == wanted) return 10 * i + j;
        if (ib[i] == 31 - wanted) return -2;
    }
    return -1;
}

static void searches(int n)
{
#pragma scop
    for (int i = 0; i < n; i++) ia[i] = position(n / 9, i) + position(2, 7);
#pragma endscop
}

static void cases(int n, double *x)
{
#pragma scop
    for (int i = 0; i < n; i++) {
        switch (ib[i] % 5) {
        case 0: x[i] = 1; break;
        case 4: continue;
        case 1:
        case 2: { x[i] += 2; } /* falls through */
        default: x[i] *= 3;
        }
        x[i] -= 0.5;
    }
#pragma endscop
}

static void alternating(int steps, int n, double u[2][n])
{
    const int last = n - 1;
#pragma scop
    for (int t = 0; t < steps; t++)
        for (int i = 0; i <= last; i++) u[(t + 1) % 2][i] = (u[t % 2][(i + 1) % n] + u[t % 2][(i + last) % n]) / 2;
#pragma endscop
}

int main(void)
{
    for (int n = 0; n < 120; n += n < 3 ? 1 : 49) {
        RUN(strided, n, a);
        RUN(unsigned_down, (size_t)n, (unsigned)n, a);
        VALUE(counters_live_on, n, 30, a);
        RUN(unrolled_with_remainder, n, a, b);
        RUN(blocked, n, 7, a, b);
        VALUE(whiles, n, b, ia);
        VALUE(jumps, n, a);
        VALUE(running_index, n, 9, a, b);
        VALUE(walking_pointers, n, 11, a, b);
        VALUE(swapped, n, 70, a, b);
        VALUE(toggled, n, 70, (void *)a, b, c);
        VALUE(declares_for_later, n, a);
        VALUE(bound_changes, n, ia);
        RUN(placed_without_braces, n, a);
        RUN(searches, n);
        RUN(cases, n, a);
        RUN(alternating, n, 70, (void *)a);
        if (n < 3) puts("tiny");
    }
    return 0;
}
