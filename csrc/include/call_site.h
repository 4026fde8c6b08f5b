/* Compile-time tests, at the call site of a rewritten region, that types and macros are unchanged. */

/// PO_HAS_TYPE
#define PO_HAS_TYPE(value, type) (__extension__ _Generic((value), type: 1, default: 0))

/// PO_EXPANDS_TO
#define PO_QUOTE(...) #__VA_ARGS__
#define PO_EXPANDS_TO(text, ...) (!__builtin_strcmp(text, PO_QUOTE(__VA_ARGS__)))
