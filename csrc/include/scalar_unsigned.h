/* Operations on unsigned scalars that differ from those in scalar_integer.h and scalar_float.h. */
#define EXAMPLE_INT32
#include "template.h"

/// po_bitcast_T for u*
PO_INLINE FLOAT_T po_bitcast_T(T a) { FLOAT_T value = 0; __builtin_memcpy(&value, &a, sizeof a); return value; }

/// po_shr_T for b* u*
PO_INLINE T po_shr_T(T a, T b) { return (T)((UNSIGNED_T)b < BITS ? a >> b : 0); }

/// po_truncdiv_T for b* u*
PO_INLINE T po_truncdiv_T(T a, T b) { return b ? (T)(a / b) : 0; }

/// po_truncmod_T for b* u*
PO_INLINE T po_truncmod_T(T a, T b) { return b ? (T)(a % b) : 0; }
