// What g++ 12's headers expect of libstdc++, and manylinux_2_28's lacks. A static libstdc++ would not do: exceptions
// pass between the extension and nanobind's back end, so both need one C++ runtime.
#include <new>
#include <sstream>

template class std::basic_stringbuf<char>;
template class std::basic_ostringstream<char>;

// Weak, because the compilers of the manylinux images link a copy of their own.
// NOLINTNEXTLINE(bugprone-std-namespace-modification)
[[gnu::weak]] void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }
