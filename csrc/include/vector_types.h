/* Vector types, in the vector extensions of GCC and Clang. */
#include "template.h"

/// po_Tv for *
typedef T po_Tv __attribute__((vector_size(PO_VECTOR_BYTES)));

/// po_Tv_memory for *
typedef T po_Tv_memory __attribute__((vector_size(PO_VECTOR_BYTES), aligned(1)));

/// po_Tv_half for *
typedef T po_Tv_half __attribute__((vector_size(PO_VECTOR_BYTES / 2)));

/// po_Tv_builtin for *
typedef BUILTIN_T po_Tv_builtin __attribute__((vector_size(PO_VECTOR_BYTES)));

/// po_T_memory for *
typedef T po_T_memory __attribute__((aligned(1), may_alias));

/// po_Bv for i*
#if PO_AVX512 && BITS >= 32
typedef BIT_MASK_T po_Bv;
#else
typedef po_Iv po_Bv;
#endif
