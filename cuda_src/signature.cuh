// Tells Python the parameter types of a user's kernel, which the driver does not know.
//
// describe<decltype(&kernel)> writes the number of parameters and then, for each, whether it is
// a pointer, its size, and NumPy's character for its type or pointee (0 if there is none).

struct __half;
struct __nv_bfloat16;

namespace pyruntime_signature {

template <typename T>
constexpr char letter = 0;
template <typename T>
constexpr char letter<const T> = letter<T>;
template <typename T>
constexpr char letter<volatile T> = letter<T>;
template <typename T>
constexpr char letter<const volatile T> = letter<T>;

#define LETTER(type, character) \
  template <>                   \
  constexpr char letter<type> = character;
LETTER(bool, '?')
LETTER(char, char(-1) > 0 ? 'B' : 'b')
LETTER(signed char, 'b')
LETTER(unsigned char, 'B')
LETTER(short, 'h')
LETTER(unsigned short, 'H')
LETTER(int, 'i')
LETTER(unsigned int, 'I')
LETTER(long, 'l')
LETTER(unsigned long, 'L')
LETTER(long long, 'q')
LETTER(unsigned long long, 'Q')
LETTER(__half, 'e')
LETTER(__nv_bfloat16, 'E')
LETTER(float, 'f')
LETTER(double, 'd')
#undef LETTER

template <typename T>
struct Parameter {
  static constexpr int is_pointer = 0, size = sizeof(T), type = letter<T>;
};
template <typename T>
struct Parameter<T*> {
  static constexpr int is_pointer = 1, size = sizeof(T*), type = letter<T>;
};

template <typename... Types>
__device__ void write(void (*)(Types...), int* out) {
  static_assert(sizeof...(Types) <= 1024, "a kernel may have at most 1024 parameters");
  *out++ = sizeof...(Types);
  ((*out++ = Parameter<Types>::is_pointer, *out++ = Parameter<Types>::size,
    *out++ = Parameter<Types>::type),
   ...);
}

template <typename Kernel>
__global__ void describe(int* out) {
  write(Kernel{}, out);
}

}  // namespace pyruntime_signature
