/* The `po_device` of an exported `.cu` file. This header is C++. */
#include <cuda_runtime.h>

#include "device.h"

#define KERNEL_TABLE /* `{function, threads},` for each kernel */

/// cuda_device
static int po_cuda_allocate(size_t bytes, uint64_t *address) { return cudaMalloc((void **)address, bytes); }
static int po_cuda_release(uint64_t address) { return cudaFree((void *)address); }
static int po_cuda_upload(uint64_t destination, const void *source, size_t bytes) {
    return cudaMemcpy((void *)destination, source, bytes, cudaMemcpyHostToDevice);
}
static int po_cuda_download(void *destination, uint64_t source, size_t bytes) {
    return cudaMemcpy(destination, (const void *)source, bytes, cudaMemcpyDeviceToHost);
}
static int po_cuda_launch(int kernel, int64_t blocks, void **parameters) {
    static const struct { const void *function; unsigned threads; } table[] = {KERNEL_TABLE
        {NULL, 0},
    };
    const dim3 grid((unsigned)blocks), block(table[kernel].threads);
    return cudaLaunchKernel(table[kernel].function, grid, block, parameters, 0, 0);
}
static uint64_t po_cuda_locate(const void *start) {
    cudaPointerAttributes attributes;
    const int is_valid = cudaPointerGetAttributes(&attributes, start) == cudaSuccess;
    return is_valid && attributes.type == cudaMemoryTypeDevice ? (uint64_t)start : 0;
}
static const po_device po_cuda = {
    po_cuda_allocate, po_cuda_release, po_cuda_upload, po_cuda_download, po_cuda_launch, po_cuda_locate, NULL, 0, 0,
};
