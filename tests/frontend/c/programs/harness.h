/* Seeded data for the test programs, and a summary of all of it after each case. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { POOL = 40000 };
static double a[POOL], b[POOL], c[POOL];
static float fa[POOL], fb[POOL];
static int ia[POOL], ib[POOL];
static unsigned char bytes[POOL];

static void reset(void)
{
    unsigned state = 12345u;
    for (int i = 0; i < POOL; i++) {
        state = state * 1664525u + 1013904223u;
        a[i] = (state >> 20) / 1024.0 - 1;
        b[i] = (state >> 8 & 4095) / 2048.0;
        c[i] = i % 7;
        fa[i] = (float)(state >> 26);
        fb[i] = (float)(i % 5);
        ia[i] = (int)(state >> 12 & 1023) - 500;
        ib[i] = (int)(state >> 16 & 31);
        bytes[i] = (unsigned char)(state >> 24);
    }
}

static void report(const char *name, double result)
{
    double real = 0;
    unsigned hash = 0;
    for (int i = 0; i < POOL; i++) {
        real += (a[i] + 3 * b[i] + 5 * c[i] + 7 * fa[i] + 11 * fb[i]) * (1 + i % 13);
        hash = ((hash * 31 + (unsigned)ia[i]) * 31 + (unsigned)ib[i]) * 31 + bytes[i];
    }
    printf("%s %.17e %.17e %u\n", name, result, real, hash);
}

#define RUN(name, ...) (reset(), name(__VA_ARGS__), report(#name, 0))
#define VALUE(name, ...) (reset(), report(#name, (double)name(__VA_ARGS__)))
