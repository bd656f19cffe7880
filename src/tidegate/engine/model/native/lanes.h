// The processor's vector registers, in the syntax that GCC and Clang share.

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define VECTOR(type, lanes) type __attribute__((vector_size(4 * (lanes)), aligned(4), may_alias))
#define INLINED static inline __attribute__((always_inline))  // so that its loops have constant bounds

// A loop that is unrolled whole, so that an array of vectors is kept in registers.
#if defined(__clang__)
#define EACH(index, count) _Pragma("clang loop unroll(full)") for (int index = 0; index < (count); index++)
#else
#define EACH(index, count) _Pragma("GCC unroll 64") for (int index = 0; index < (count); index++)
#endif

typedef VECTOR(float, LANES) Floats;
