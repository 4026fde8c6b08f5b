// The subset of the CUDA runtime that exported files use. A kernel's address is that of its `mock::launch`.
#include "threads.h"

enum { cudaSuccess, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemoryTypeDevice };
typedef unsigned dim3;
struct cudaPointerAttributes { int type; };

static int cudaMalloc(void **address, size_t bytes) { return !(*address = memset(malloc(bytes), 0x7b, bytes)); }
static int cudaFree(void *address) { return free(address), cudaSuccess; }
static int cudaMemcpy(void *to, const void *from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }
static int cudaStreamSynchronize(int) { return cudaSuccess; }
static int cudaPointerGetAttributes(cudaPointerAttributes *found, const void *) { return found->type = 0; }
static int cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **parameters, int, int) {
    return ((void (*)(unsigned, unsigned, void **, bool))kernel)(blocks, threads, parameters, true), cudaSuccess;
}
