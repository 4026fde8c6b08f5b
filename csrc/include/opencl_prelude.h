/* The start of every OpenCL kernel source. This header is OpenCL C. */

/// opencl_prelude
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif
typedef char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef uchar uint8_t; typedef ushort uint16_t; typedef uint uint32_t; typedef ulong uint64_t;
#define INT64_C(value) value##L
#define UINT64_C(value) value##UL
#define INT64_MIN LONG_MIN
#define po_multiply_high(a, b) mul_hi(a, b)
