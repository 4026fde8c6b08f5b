/* A mock of libcuda.so.1, which NVIDIA's real Python bindings load. A module's image is the path of a library.
 *
 * Device memory is filled with garbage, and ends at a guard page. Calls need a current context.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500 };
enum { PAGE = 4096, MOST_BLOCKS = 4096 };

/* The tests read and set these. */
int64_t mock_devices = 1, mock_capacity = 1L << 32, mock_in_use, mock_uploaded, mock_downloaded, mock_launches;
int64_t mock_stream, mock_waited_for, mock_launch_status;

static __thread int depth;
static struct { char *start, *mapping; size_t bytes, mapped; } blocks[MOST_BLOCKS];

static int is_inside(uint64_t address, size_t bytes) {
    for (int n = 0; n < MOST_BLOCKS; n++)
        if (blocks[n].start && (char *)address >= blocks[n].start && (char *)address + bytes <= blocks[n].start + blocks[n].bytes)
            return 1;
    return 0;
}

int cuInit(unsigned flags) { return mock_devices ? OK : NO_DEVICE; }
int cuGetExportTable(void **table, void *name) { return NOT_FOUND; } /* NVRTC asks, for its cache */
int cuCtxSynchronize(void) { return depth ? OK : INVALID_CONTEXT; }
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int length, int device) { return snprintf(name, length, "Mock GPU"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 75 ? 9 : 0, OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = blocks, OK; }
int cuCtxPushCurrent(void *context) { return context == blocks ? depth++, OK : INVALID_CONTEXT; }
int cuCtxPopCurrent(void **context) { return depth ? depth--, OK : INVALID_CONTEXT; }
int cuStreamSynchronize(void *stream) { return mock_waited_for |= 1L << (intptr_t)stream, depth ? OK : INVALID_CONTEXT; }

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    return attribute == 9 && is_inside(address, 1) ? *(int *)value = 0, OK : INVALID_VALUE;
}

int cuModuleLoadData(void **module, const char *path) {
    return !depth ? INVALID_CONTEXT : (*module = dlopen(path, RTLD_NOW)) ? OK : INVALID_IMAGE;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    char symbol[200];
    snprintf(symbol, sizeof symbol, "mock_%s", name);
    return (*function = dlsym(module, symbol)) ? OK : NOT_FOUND;
}

int cuMemAlloc(uint64_t *address, size_t bytes) {
    if (!depth || !bytes) return depth ? INVALID_VALUE : INVALID_CONTEXT;
    if (bytes > (size_t)(mock_capacity - mock_in_use)) return OUT_OF_MEMORY;
    int n = 0;
    while (blocks[n].start) n++;
    const size_t aligned = (bytes + 15) / 16 * 16, usable = (aligned + PAGE - 1) / PAGE * PAGE;
    char *mapping = mmap(NULL, usable + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + PAGE, usable, PROT_READ | PROT_WRITE);
    memset(mapping + PAGE, 0x7b, usable);
    blocks[n].mapping = mapping, blocks[n].mapped = usable + 2 * PAGE;
    blocks[n].start = mapping + PAGE + usable - aligned, blocks[n].bytes = bytes;
    mock_in_use += bytes;
    return *address = (uint64_t)blocks[n].start, OK;
}

int cuMemFree(uint64_t address) {
    for (int n = 0; depth && n < MOST_BLOCKS; n++)
        if (blocks[n].start == (char *)address) {
            mock_in_use -= blocks[n].bytes, blocks[n].start = NULL;
            return munmap(blocks[n].mapping, blocks[n].mapped);
        }
    return INVALID_VALUE;
}

int cuMemcpyHtoDAsync(uint64_t to, const void *from, size_t bytes, void *stream) {
    if (!depth || !is_inside(to, bytes)) return INVALID_VALUE;
    return memcpy((void *)to, from, bytes), mock_uploaded += bytes, OK;
}

int cuMemcpyDtoHAsync(void *to, uint64_t from, size_t bytes, void *stream) {
    if (!depth || !is_inside(from, bytes)) return INVALID_VALUE;
    return memcpy(to, (void *)from, bytes), mock_downloaded += bytes, OK;
}

int cuLaunchKernel(void (*function)(unsigned, unsigned, void **), unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void *stream, void **parameters, void **extra) {
    if (!depth || !gx || gx >> 31 || bx > 1024 || gy * gz * by * bz != 1 || shared || extra) return INVALID_VALUE;
    if (mock_launch_status) return mock_launch_status;
    mock_launches++, mock_stream = (intptr_t)stream;
    return function(gx, bx, parameters), OK;
}

int cuGetProcAddress_v2(const char *symbol, void **function, int version, uint64_t flags, int *status) {
    Dl_info own;
    dladdr(cuInit, &own);
    *function = dlsym(dlopen(own.dli_fname, RTLD_NOW), symbol);
    if (status) *status = !*function;
    return OK;
}
