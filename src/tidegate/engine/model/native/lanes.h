// The processor's vector registers, in the syntax that GCC and Clang share.

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define VECTOR(type, lanes) type __attribute__((vector_size(4 * (lanes)), aligned(4), may_alias))
#define UNROLLED _Pragma("GCC unroll 64")  // so that an array of vectors is kept in registers

typedef VECTOR(float, LANES) Floats;
