"""What the loader looks up in a library. Building this ahead of time keeps the C parser out of every start."""

import cffi

ffi = cffi.FFI()
ffi.set_source("polyopt._abi", None)
ffi.cdef("""
    int polyopt_match(const void *arguments);
    int polyopt_run(void *call);
    int omp_get_max_threads(void);
    int omp_pause_resource_all(int kind);
    int kmp_get_blocktime(void);
""")
