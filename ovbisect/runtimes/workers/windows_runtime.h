// The little that the pass filter needs of libc++ and of MinGW's start-up code. A part of pass_filter_windows.h.
//
// zig ships both as sources, and takes minutes to compile them. Without them the filter builds in seconds. If something
// further is needed, the linker names it; setup.py lists the functions of Windows.
// No constructor of a global would run, so setup.py makes one an error.

template class std::basic_string<char>;

void* operator new(size_t bytes) {
    void* block = std::malloc(bytes ? bytes : 1);
    if (!block) RaiseException(STATUS_NO_MEMORY, EXCEPTION_NONCONTINUABLE, 0, nullptr);
    return block;
}
void operator delete(void* block) noexcept { std::free(block); }

void std::__libcpp_verbose_abort(const char*, ...) noexcept { std::abort(); }

std::string std::to_string(long long number) {
    char digits[24];
    return _i64toa(number, digits, 10);
}
std::string std::to_string(unsigned long long number) {
    char digits[24];
    return _ui64toa(number, digits, 10);
}
std::string std::to_string(int number) { return std::to_string(static_cast<long long>(number)); }

// For hash tables, whose keys here are all addresses.
size_t std::__next_prime(size_t number) {
    for (size_t divisor = 2; divisor * divisor <= number; ++divisor) {
        if (number % divisor == 0) ++number, divisor = 1;
    }
    return number;
}
size_t std::__hash_memory(_LIBCPP_NOESCAPE const void* key, size_t bytes) noexcept {
    size_t hash = 0;
    std::memcpy(&hash, key, std::min(bytes, sizeof hash));
    return hash;
}

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    const auto [whole, rest] = std::div(ticks.QuadPart, rate.QuadPart);
    return time_point(seconds(whole) + nanoseconds(rest * 1'000'000'000 / rate.QuadPart));
}

// This tells Windows where the thread_local variables lie: the linker sorts them between the two marks.
extern "C" {
ULONG _tls_index;
__attribute__((section(".tls"))) char _tls_start;
__attribute__((section(".tls$ZZZ"))) char _tls_end;
struct TlsDirectory {
    const void *start, *end, *index, *callbacks;
    DWORD zeros, flags;
};
__attribute__((used)) extern const TlsDirectory _tls_used{&_tls_start, &_tls_end, &_tls_index, nullptr, 0, 0};
}
