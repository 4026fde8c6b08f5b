// Runs CUDA kernels on the CPU, one thread at a time from barrier to barrier.
//
// This order exposes data races: a thread sees all writes of earlier threads and none of later ones. Each launch
// reverses the order. Barrier divergence aborts the process.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() mock::wait(__LINE__)
#define __shfl_xor_sync(mask, value, distance) mock::shuffle(value, distance)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

static inline float __fmul_rn(float a, float b) { return a * b; }
static inline double __dmul_rn(double a, double b) { return a * b; }
static inline int64_t __mul64hi(int64_t a, int64_t b) { return (int64_t)((__int128)a * b >> 64); }
template <class T> static void atomicAdd(T *place, T value) { *place += value; }
template <class T, class U> static T atomicCAS(T *place, U expected, U value) {
    return *place == (T)expected ? std::exchange(*place, (T)value) : *place;
}

namespace mock {
enum { MOST_THREADS = 1024, STACK = 32 << 10, DONE = -1, IN_SHUFFLE = -2, WARP = 32 };
static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static int lines[MOST_THREADS];
static void (*body)(void **);
static void **parameters;
static bool backward, in_step, turn;

static inline void wait(int line) {
    lines[threadIdx.x] = line;
    swapcontext(threads + threadIdx.x, &scheduler);
}

// Double-buffered, so that a thread's next value does not overwrite one that has not been read yet.
template <class T> static T shuffle(T value, unsigned distance) {
    static T slots[2][MOST_THREADS];
    T *const own = slots[turn];
    own[threadIdx.x] = value;
    wait(IN_SHUFFLE);
    return own[threadIdx.x ^ distance];
}

static void start() {
    body(parameters);
    lines[threadIdx.x] = DONE;
}

static void resume(unsigned thread, bool fresh) {
    threadIdx.x = thread;
    if (fresh) {
        getcontext(threads + thread);
        threads[thread].uc_stack = {stacks[thread], 0, STACK};
        threads[thread].uc_link = &scheduler;
        makecontext(threads + thread, start, 0);
    }
    swapcontext(&scheduler, threads + thread);
}

static void run_block(unsigned count) {
    for (bool fresh = true; fresh || lines[0] != DONE; fresh = false) {
        for (unsigned first = 0; first < count; first += WARP)
            for (bool again = false; !again || lines[threadIdx.x] == IN_SHUFFLE; again = true, turn = !turn)
                for (unsigned n = first; n < count && n < first + WARP; n++) {
                    threadIdx.x = backward ? count - 1 - n : n;
                    in_step ? resume(threadIdx.x, fresh && !again) : start();
                }
        for (unsigned n = 0; n < count; n++)
            if (lines[n] != lines[0]) fputs("threads wait at different barriers\n", stderr), abort();
    }
}

template <class... T, size_t... N> static void call(void (*kernel)(T...), void **words, std::index_sequence<N...>) {
    kernel(*(T *)words[N]...);
}
template <class... T> static void call(void (*kernel)(T...), void **words) {
    call(kernel, words, std::index_sequence_for<T...>());
}

template <auto kernel> static void launch(unsigned blocks, unsigned count, void **words, bool barriers) {
    body = [](void **given) { call(kernel, given); };
    parameters = words, in_step = barriers, gridDim.x = blocks;
    backward = !backward;
    for (unsigned n = 0; n < blocks; n++) blockIdx.x = backward ? blocks - 1 - n : n, run_block(count);
}
}  // namespace mock

#define MOCK_ENTRY(name, barriers) \
    extern "C" void mock_##name(unsigned blocks, unsigned count, void **words) { \
        mock::launch<name>(blocks, count, words, barriers); \
    }
