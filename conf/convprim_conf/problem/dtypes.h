// The element types, for Python, both libraries and the CUDA kernels. NVRTC reads this file, so it includes nothing.
#pragma once

// Each row has the constant, NumPy's name, the bytes, the significant bits of a float, and the type that it sums in.
#define CP_FOR_TYPES(ROW)                            \
  ROW(CP_FLOAT64, float64, 8, 53, float64)           \
  ROW(CP_FLOAT32, float32, 4, 24, float32)           \
  ROW(CP_FLOAT16, float16, 2, 11, float32)           \
  ROW(CP_BFLOAT16, bfloat16, 2, 8, float32)          \
  ROW(CP_COMPLEX64, complex64, 8, 24, complex64)     \
  ROW(CP_COMPLEX128, complex128, 16, 53, complex128) \
  ROW(CP_INT32, int32, 4, 0, int32)                  \
  ROW(CP_INT8, int8, 1, 0, int32)                    \
  ROW(CP_UINT8, uint8, 1, 0, int32)                  \
  ROW(CP_INT64, int64, 8, 0, int64)  // only of scatter's indices

#define CP_CONSTANT_OF(constant, ...) constant,
enum cp_dtype { CP_FOR_TYPES(CP_CONSTANT_OF) };

#ifdef __CUDACC_RTC__
#define CP_INLINE inline
#define CP_ALIGN_ON_GPU(bytes) alignas(bytes)
#else
// The CPU kernels are compiled once per instruction set. A shared function that was not inlined would be merged by the
// linker, and the baseline could then end up in the AVX-512 copy.
#define CP_INLINE inline __attribute__((always_inline))
#define CP_ALIGN_ON_GPU(bytes)
#endif

namespace convprim {

template <class Real>
struct CP_ALIGN_ON_GPU(2 * sizeof(Real)) Complex {
  Real real, imaginary;

  Complex() = default;
  CP_INLINE Complex(Real real, Real imaginary = 0) : real(real), imaginary(imaginary) {}
  template <class Other>
  CP_INLINE Complex(Complex<Other> other) : real(Real(other.real)), imaginary(Real(other.imaginary)) {}

  CP_INLINE Complex conjugate() const { return {real, -imaginary}; }
  CP_INLINE void operator+=(Complex other) { real += other.real, imaginary += other.imaginary; }
  CP_INLINE Complex operator*(Complex other) const {
    return {real * other.real - imaginary * other.imaginary, real * other.imaginary + imaginary * other.real};
  }
};

using float64 = double;
using float32 = float;
struct float16;  // each backend converts these two in its own way
struct bfloat16;
using complex64 = Complex<float>;
using complex128 = Complex<double>;
using int32 = int;
using int8 = signed char;
using uint8 = unsigned char;
using int64 = long long;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// Sums of int32 are kept unsigned, since they must wrap.
#define CP_CONSTANT_IF_SAME(constant, name, ...) kSame<T, name> ? constant:
template <class T>
constexpr cp_dtype kDtype = CP_FOR_TYPES(CP_CONSTANT_IF_SAME) CP_INT32;
template <class T>
constexpr bool kIsComplex = kSame<T, complex64> || kSame<T, complex128>;

#define CP_BYTES_OF(constant, name, bytes, ...) bytes,
CP_INLINE constexpr long size_of(cp_dtype dtype) {
  constexpr int8 kSizes[] = {CP_FOR_TYPES(CP_BYTES_OF)};
  return kSizes[dtype];
}

}  // namespace convprim
