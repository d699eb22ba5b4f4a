// The pass filter's layer for Linux. A part of pass_filter.cpp, which lists what a layer provides.
//
// libopenvino calls its own functions through its PLT, so definitions with the same symbols take their place when this
// library is loaded first. OpenVINO's strings are only ever read through their first word, which points at the
// characters in both of libstdc++'s ABIs.

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <memory>
#include <typeinfo>

#define APPLY "_ZN2ov4pass11MatcherPass5applyESt10shared_ptrINS_4NodeEE"
#define REGISTER_MATCHER \
    "_ZN2ov4pass11MatcherPass16register_matcherERKSt10shared_ptrINS0_7pattern7MatcherEERKSt8functionIFbRS4_EE" \
    "RKNS_8EnumMaskINS0_12PassPropertyEEE"
#define MATCH_VALUE "_ZN2ov4pass7pattern7Matcher11match_valueERKNS_6OutputINS_4NodeEEES7_"
#define DISABLE "_ZN2ov4pass10PassConfig7disableERKNS_16DiscreteTypeInfoE"
#define ENABLE "_ZN2ov4pass10PassConfig6enableERKNS_16DiscreteTypeInfoE"
#define RUN_PASS "_ZN2ov4pass7Manager8run_passERKSt10shared_ptrINS0_8PassBaseEERKS2_INS_5ModelEE"
#define RUN_PASS_WITH_FLAG RUN_PASS "b"

#define EXPORTED __attribute__((visibility("default")))
#define IN_PLACE_OF(symbol) asm(symbol) EXPORTED

namespace {

struct Object {
    virtual ~Object();
};
using Shared = std::shared_ptr<Object>;
using Weak = std::weak_ptr<Object>;

void (*destroy_string)(void*);
struct ForeignString {
    const char* text;
    char rest[24];
    ~ForeignString() { destroy_string(this); }
};

ForeignString (*pass_name)(const Object*);
const ForeignString& (*node_name)(const Object*);
std::vector<Shared> (*ordered_ops)(const Object*);
size_t (*input_count)(const Object*);
const Object* (*input_node)(const Object*, size_t);
Shared (*shared_input_node)(const Object*, size_t);

bool can_walk_models() { return ordered_ops && input_count && input_node && shared_input_node; }

std::string name_of_pass(const Object* pass) { return pass_name(pass).text; }

const char* name_of_node(const Object* node) { return node_name(node).text; }

std::string type_of(const Object& node) {
    char* type = abi::__cxa_demangle(typeid(node).name(), nullptr, nullptr, nullptr);
    const std::string name = type ? type : "";
    std::free(type);
    return name;
}

// Here the caller destroys an argument that it passed by value.
void drop_argument(Shared*) {}

template <typename Run, typename Tidy>
bool run_or_tidy(Run run, Tidy tidy) {
    try {
        return run();
    } catch (...) {
        tidy();
        throw;
    }
}

int find_openvino(dl_phdr_info* library, size_t, void* handle) {
    if (!std::strstr(library->dlpi_name, "/libopenvino.so")) return 0;
    *static_cast<void**>(handle) = dlopen(library->dlpi_name, RTLD_NOW | RTLD_NOLOAD);
    return 1;
}

template <typename Function>
bool resolve(void* library, Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    return function != nullptr;
}

// Python loads OpenVINO locally, so its functions are found through its own handle.
template <typename Hooks>
bool attach(Hooks for_each_hook) {
    void* library = nullptr;
    dl_iterate_phdr(find_openvino, &library);
    if (!library) return false;
    resolve(library, ordered_ops, "_ZNK2ov5Model15get_ordered_opsEv");
    resolve(library, input_count, "_ZNK2ov4Node14get_input_sizeEv");
    resolve(library, input_node, "_ZNK2ov4Node18get_input_node_ptrEm");
    resolve(library, shared_input_node, "_ZNK2ov4Node25get_input_node_shared_ptrEm");
    for_each_hook([&](const char* symbol, auto& real, auto) { resolve(library, real, symbol); });
    return (resolve(library, pass_name, "_ZNK2ov4pass8PassBase8get_nameB5cxx11Ev") &&
            resolve(library, node_name, "_ZNK2ov4Node17get_friendly_nameB5cxx11Ev") &&
            resolve(library, destroy_string, "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")) ||
           (resolve(library, pass_name, "_ZNK2ov4pass8PassBase8get_nameEv") &&
            resolve(library, node_name, "_ZNK2ov4Node17get_friendly_nameEv") &&
            resolve(library, destroy_string, "_ZNSsD1Ev"));
}

}  // namespace
