/* The entry point that is appended to a C file, so that Python can call one of its functions. */
#define SIZE_PARAMETERS long long *po_sizes /* followed by the function's parameters */
#define SIZE_ASSIGNMENTS po_sizes[0] = 0;   /* the required size of each array */
#define SIZE_ARGUMENTS po_addresses[1]
#define FUNCTION_CALL (void)0

/// ffi_entry
static void po_compute_sizes(SIZE_PARAMETERS) { SIZE_ASSIGNMENTS }
__attribute__((visibility("default"))) int polyopt_run(void *po_call) {
    void **po_addresses = po_call;
    if (po_addresses[1]) po_compute_sizes(SIZE_ARGUMENTS);
    else FUNCTION_CALL;
    return 0;
}
