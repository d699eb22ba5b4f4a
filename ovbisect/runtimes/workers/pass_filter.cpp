// Logs and vetoes the graph rewrites of a stock OpenVINO.
//
// libopenvino calls MatcherPass::apply and Manager::run_pass through its PLT, so the definitions here take
// their place when this library is loaded first. It uses no OpenVINO header, and OpenVINO's strings are
// only ever read through their first word, which points at the characters in both of libstdc++'s ABIs.
//
// The log is a series of records of three NUL-terminated fields: a kind, a name, and a node's name.

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <typeinfo>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#define APPLY "_ZN2ov4pass11MatcherPass5applyESt10shared_ptrINS_4NodeEE"
#define REGISTER_MATCHER \
    "_ZN2ov4pass11MatcherPass16register_matcherERKSt10shared_ptrINS0_7pattern7MatcherEERKSt8functionIFbRS4_EE" \
    "RKNS_8EnumMaskINS0_12PassPropertyEEE"
#define MATCH_VALUE "_ZN2ov4pass7pattern7Matcher11match_valueERKNS_6OutputINS_4NodeEEES7_"
#define DISABLE "_ZN2ov4pass10PassConfig7disableERKNS_16DiscreteTypeInfoE"
#define ENABLE "_ZN2ov4pass10PassConfig6enableERKNS_16DiscreteTypeInfoE"
#define RUN_PASS "_ZN2ov4pass7Manager8run_passERKSt10shared_ptrINS0_8PassBaseEERKS2_INS_5ModelEE"

namespace {

struct Object {  // a Node, a PassBase or a Model
    virtual ~Object();
};
using Shared = std::shared_ptr<Object>;

void (*destroy_string)(void*);
struct ForeignString {
    const char* text;
    char rest[24];
    ~ForeignString() { destroy_string(this); }
};

// A shared_ptr argument is passed by address, whether it is declared by value or by reference.
bool (*real_apply)(Object*, Shared*);
bool (*real_run_pass)(Object*, Shared*, Shared*);
bool (*real_run_pass_with_flag)(Object*, Shared*, Shared*, bool);
void (*real_register_matcher)(Object*, void*, void*, void*);
bool (*real_match_value)(void*, void*, void*);
// A pass's type is passed by address, and begins with its name.
void (*real_disable)(void*, const char* const*);
void (*real_enable)(void*, const char* const*);
ForeignString (*name_of_pass)(const Object*);
const ForeignString& (*name_of_node)(const Object*);
std::vector<Shared> (*ordered_ops)(const Object*);
size_t (*input_count)(const Object*);
const Object* (*input_node)(const Object*, size_t);
Shared (*shared_input_node)(const Object*, size_t);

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
bool attach() {
    void* library = nullptr;
    dl_iterate_phdr(find_openvino, &library);
    if (!library) return false;
    resolve(library, ordered_ops, "_ZNK2ov5Model15get_ordered_opsEv");
    resolve(library, input_count, "_ZNK2ov4Node14get_input_sizeEv");
    resolve(library, input_node, "_ZNK2ov4Node18get_input_node_ptrEm");
    resolve(library, shared_input_node, "_ZNK2ov4Node25get_input_node_shared_ptrEm");
    resolve(library, real_register_matcher, REGISTER_MATCHER);
    resolve(library, real_match_value, MATCH_VALUE);
    resolve(library, real_disable, DISABLE);
    resolve(library, real_enable, ENABLE);
    resolve(library, real_run_pass, RUN_PASS);
    resolve(library, real_run_pass_with_flag, RUN_PASS "b");
    const bool has_names =
        (resolve(library, name_of_pass, "_ZNK2ov4pass8PassBase8get_nameB5cxx11Ev") &&
         resolve(library, name_of_node, "_ZNK2ov4Node17get_friendly_nameB5cxx11Ev") &&
         resolve(library, destroy_string, "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")) ||
        (resolve(library, name_of_pass, "_ZNK2ov4pass8PassBase8get_nameEv") &&
         resolve(library, name_of_node, "_ZNK2ov4Node17get_friendly_nameEv") &&
         resolve(library, destroy_string, "_ZNSsD1Ev"));
    return resolve(library, real_apply, APPLY) && has_names && (real_run_pass || real_run_pass_with_flag);
}

// Passes run before the filter is ever armed, as when a model is read.
bool attached() {
    static const bool found = attach();
    return found;
}

struct Skip {
    std::string pass, node;  // an empty node means everywhere
};
int log_file = -1;
std::vector<Skip> skips;
std::string watched;
thread_local const Object* current_model;

void record(char kind, const std::string& name, const std::string& node = "") {
    const std::string line = std::string{kind, '\0'} + name + '\0' + node + '\0';
    // Unbuffered, so that the log survives a crash.
    if (write(log_file, line.data(), line.size()) < 0) log_file = -1;
}

std::string without_namespace(const std::string& name) {
    const auto at = name.rfind("::", name.find('<'));
    return at == std::string::npos ? name : name.substr(at + 2);
}

bool is_vetoed(const std::string& pass, const std::string& node) {
    const std::string name = without_namespace(pass);
    for (const Skip& skip : skips) {
        if (skip.pass == name && (skip.node.empty() || skip.node == node)) {
            record('V', pass, node);
            return true;
        }
    }
    return false;
}

std::string address(const Object* node) { return std::to_string(reinterpret_cast<size_t>(node)); }

std::string type_of(const Object& node) {
    char* type = abi::__cxa_demangle(typeid(node).name(), nullptr, nullptr, nullptr);
    const std::string name = type ? type : "";
    std::free(type);
    return name;
}

#include "pass_details.h"

// Logs each op's type, and then its address, those of its inputs, a colon and its name.
// Holds no node once it returns: a node that is kept alive still counts as a consumer of its inputs.
void record_ops(char kind) {
    if (!current_model || !ordered_ops || !input_count || !input_node) return;
    for (const Shared& node : ordered_ops(current_model)) {
        const Object& object = *node;
        std::string links = address(&object);
        for (size_t at = 0; at < input_count(&object); ++at) links += ' ' + address(input_node(&object, at));
        record(kind, type_of(object), links + ':' + name_of_node(&object).text);
    }
}

template <typename Run>
bool filter_pass(const Shared& pass, const Shared& model, Run run) {
    if (!attached() || log_file < 0) return run();
    const std::string name = name_of_pass(pass.get()).text;
    if (is_vetoed(name, "")) return false;
    struct Scope {  // ends in order when a pass throws, too
        const std::string& name;
        const Object* outer;
        bool changed;
        ~Scope() {
            record(changed ? 'C' : 'E', name, details::end_pass(outer));
            current_model = outer;
        }
    } scope{name, current_model, false};
    current_model = model.get();
    record('P', name, details::begin_pass());
    return scope.changed = run();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

bool apply(Object*, Shared*) asm(APPLY);
bool apply(Object* matcher, Shared* node) {
    if (!attached() || log_file < 0) return real_apply(matcher, node);
    // Copied first, since a rewrite hands the name on to the new node.
    const std::string root = name_of_node(node->get()).text;
    if (details::level) return details::apply(matcher, node, root);
    bool is_watched = false;
    if (!skips.empty() || !watched.empty()) {
        const std::string pass = name_of_pass(matcher).text;
        if (is_vetoed(pass, root)) return false;
        is_watched = without_namespace(pass) == watched;
    }
    if (is_watched) {
        record('W', watched, root);
        record_ops('B');
    }
    // A matcher that throws counts as having rewritten, since skipping it may be the cure.
    bool rewrote = true;
    struct Outcome {
        const Object* matcher;
        const std::string& root;
        const bool& rewrote;
        ~Outcome() {
            if (rewrote) record('R', name_of_pass(matcher).text, root);
        }
    } outcome{matcher, root, rewrote};
    rewrote = real_apply(matcher, node);
    if (rewrote && is_watched) record_ops('A');
    return rewrote;
}

bool run_pass(Object*, Shared*, Shared*) asm(RUN_PASS);
bool run_pass(Object* manager, Shared* pass, Shared* model) {
    return filter_pass(*pass, *model, [&] { return real_run_pass(manager, pass, model); });
}

// Releases up to 2026.0 have a third argument.
bool run_pass_with_flag(Object*, Shared*, Shared*, bool) asm(RUN_PASS "b");
bool run_pass_with_flag(Object* manager, Shared* pass, Shared* model, bool flag) {
    return filter_pass(*pass, *model, [&] { return real_run_pass_with_flag(manager, pass, model, flag); });
}

void register_matcher(Object*, void*, void*, void*) asm(REGISTER_MATCHER);
void register_matcher(Object* pass, void* matcher, void* callback, void* properties) {
    const bool is_logged = attached() && log_file >= 0 && details::level;
    real_register_matcher(pass, matcher, callback, properties);
    if (is_logged) record('M', name_of_pass(pass).text);
}

bool match_value(void*, void*, void*) asm(MATCH_VALUE);
bool match_value(void* matcher, void* pattern, void* value) {
    details::Match* const match = attached() ? details::match : nullptr;
    if (!match) return real_match_value(matcher, pattern, value);
    const bool is_root = !match->steps++;
    const bool fits = real_match_value(matcher, pattern, value);
    if (is_root) {  // what follows is the callback, which may match other things
        match->is_whole = fits;
        details::match = nullptr;
    }
    return fits;
}

void disable_pass(void*, const char* const*) asm(DISABLE);
void disable_pass(void* config, const char* const* type) {
    if (attached() && log_file >= 0 && details::level) record('O', *type);
    real_disable(config, type);
}

void enable_pass(void*, const char* const*) asm(ENABLE);
void enable_pass(void* config, const char* const* type) {
    if (attached() && log_file >= 0 && details::level) record('I', *type);
    real_enable(config, type);
}

// Whether OpenVINO, which must be loaded by now, has all the functions that logging needs.
bool ovbisect_attach() { return attached(); }

// Start logging to `file`, with no skips; or stop, if it is -1. The ops around each rewrite by `watch` are logged.
void ovbisect_arm(int file, const char* watch) {
    log_file = file;
    watched = watch;
    skips.clear();
    details::level = 0;
}

void ovbisect_detail(int level) { details::level = level; }

void ovbisect_skip(const char* pass, const char* node) { skips.push_back({pass, node}); }

}  // extern "C"
#pragma GCC visibility pop
