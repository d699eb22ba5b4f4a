// The little of OpenVINO's API that the recorder calls. It is found by symbol, so one build serves every release.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ov_api {

inline void* library;

template <typename Function>
Function* optional(const char* symbol) {
    return reinterpret_cast<Function*>(dlsym(library, symbol));
}

// The first of these symbols that this release has.
template <typename Function>
Function* find(std::initializer_list<const char*> symbols) {
    for (const char* symbol : symbols) {
        if (auto* found = optional<Function>(symbol)) return found;
    }
    throw std::runtime_error(std::string("this OpenVINO lacks ") + *symbols.begin());
}

// A Tensor, a CompiledModel, an InferRequest and a VariableState are each this.
struct Handle {
    std::shared_ptr<void> impl, plugin;
    ~Handle() { impl.reset(); }  // before the library that holds its code
};
using Model = std::shared_ptr<void>;
using Shape = std::vector<size_t>;
struct Port;

// In both of libstdc++'s ABIs, the first word of a string or a path points at its characters.
inline const char* text_of(const void* string) { return *static_cast<const char* const*>(string); }

// The same for a std::wstring, in UTF-8.
inline std::string wide_text_of(const void* string) {
    std::string text;
    for (const wchar_t* at = *static_cast<const wchar_t* const*>(string); *at; ++at) {
        const int further = *at < 0x80 ? 0 : *at < 0x800 ? 1 : *at < 0x10000 ? 2 : 3;
        const int mark = further ? 0xff80 >> further : 0;
        text += static_cast<char>(mark | (*at >> 6 * further));
        for (int left = further - 1; left >= 0; --left) text += static_cast<char>(0x80 | ((*at >> 6 * left) & 0x3f));
    }
    return text;
}

// The first word of a port points at its node.
inline const void* node_of(const void* port) { return *static_cast<const void* const*>(port); }

inline bool has_old_strings() {
    static const bool found = optional<void()>("_ZN2ov12InferRequest10get_tensorERKSs");
    return found;
}

// A string in the ABI of the OpenVINO that is loaded.
class String {
  public:
    explicit String(const std::string& text) : new_(text) {
        // The old kind has its length, capacity and count of users before its characters. At -1 it is never shared.
        const size_t header[] = {text.size(), text.size(), static_cast<size_t>(-1)};
        old_.resize(sizeof header / sizeof(size_t) + text.size() / sizeof(size_t) + 1);
        std::memcpy(old_.data(), header, sizeof header);
        characters_ = reinterpret_cast<char*>(old_.data()) + sizeof header;
        std::memcpy(characters_, text.data(), text.size());
    }
    const void* get() const { return has_old_strings() ? static_cast<const void*>(&characters_) : &new_; }

  private:
    std::string new_;
    std::vector<size_t> old_;
    char* characters_;
};

inline std::string version() {
    struct Version {
        const char *build, *description;
    };
    return find<Version()>({"get_openvino_version"})().build;
}

inline std::string library_path() {
    Dl_info info;
    return dladdr(dlsym(library, "get_openvino_version"), &info) ? info.dli_fname : "";
}

// Properties

struct Any {
    void* words[32];
    ~Any() { find<void(Any*)>({"_ZN2ov3AnyD1Ev"})(this); }
};

inline std::string printed(const void* any) {
    std::ostringstream text(std::ios::out);  // the default constructor needs a newer libstdc++
    find<void(const void*, std::ostream&)>({"_ZNK2ov3Any5printERSo"})(any, text);
    return text.str();
}

// A map's entries lie at the same place in its nodes whatever their type. Each is a string, and then an Any.
inline std::map<std::string, std::string> entries_of(const void* any_map) {
    std::map<std::string, std::string> found;
    for (const auto& entry : *static_cast<const std::map<const char*, char>*>(any_map)) {
        const char* value = reinterpret_cast<const char*>(&entry) + (has_old_strings() ? 8 : sizeof(std::string));
        try {
            found[entry.first] = printed(value);
        } catch (const std::exception&) {
            found[entry.first] = "";
        }
    }
    return found;
}

inline std::string property_of(const Handle& compiled, const char* name) {
    static const auto get = find<Any(const Handle*, const void*)>(
        {"_ZNK2ov13CompiledModel12get_propertyERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
         "_ZNK2ov13CompiledModel12get_propertyERKSs"});
    try {
        const Any value = get(&compiled, String(name).get());
        return printed(&value);
    } catch (const std::exception&) {
        return "";
    }
}

// Models

inline Model read_file(const void* core, const std::string& path) {
    const std::map<int, int> no_properties;
    // The last has no properties, and ignores them.
    return find<Model(const void*, const void*, const void*, const void*)>(
        {"_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_RKSt3mapIS6_NS_3AnyESt4lessIS6_"
         "ESaISt4pairIS7_SA_EEE",
         "_ZNK2ov4Core10read_modelERKSsS2_RKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S4_EEE",
         "_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_",
         "_ZNK2ov4Core10read_modelERKSsS2_"})(core, String(path).get(), String("").get(), &no_properties);
}

inline Model read_text(const void* core, const void* text, const void* weights) {
    return find<Model(const void*, const void*, const void*)>(
        {"_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKNS_6TensorE",
         "_ZNK2ov4Core10read_modelERKSsRKNS_6TensorE"})(core, text, weights);
}

// Writes a clone, since serialising changes a model a little. Each constant is one write to `weights`.
// Returns the clone, which shares the memory of its constants with the model.
inline Model serialise(const Model& model, std::ostream& xml, std::ostream& weights) {
    struct Pass {
        virtual ~Pass();
    };
    const Model clone = find<Model(const void*)>({"_ZNK2ov5Model5cloneEv"})(model.get());
    alignas(16) char room[4096];
    find<void(void*, std::ostream&, std::ostream&, int)>({"_ZN2ov4pass9SerializeC1ERSoS2_NS1_7VersionE"})(
        room, xml, weights, 0);
    const auto destroy = [](Pass* pass) { pass->~Pass(); };
    const std::unique_ptr<Pass, decltype(destroy)> pass(reinterpret_cast<Pass*>(room), destroy);
    find<bool(Pass*, const Model&)>({"_ZN2ov4pass9Serialize12run_on_modelERKSt10shared_ptrINS_5ModelEE"})(
        pass.get(), clone);
    return clone;
}

// They are asked for one at a time until there is none, so that nothing depends on the size of a port.
inline std::vector<const Port*> ports_of(const Handle& compiled, const char* symbol) {
    const auto get = find<const Port*(const Handle*, size_t)>({symbol});
    std::vector<const Port*> found;
    try {
        while (true) found.push_back(get(&compiled, found.size()));
    } catch (const std::exception&) {
        return found;
    }
}

inline auto inputs_of(const Handle& compiled) { return ports_of(compiled, "_ZNK2ov13CompiledModel5inputEm"); }
inline auto outputs_of(const Handle& compiled) { return ports_of(compiled, "_ZNK2ov13CompiledModel6outputEm"); }

// Null if there is none.
inline const Port* input_named(const Handle& compiled, const std::string& name) {
    const auto get = find<const Port*(const Handle*, const void*)>(
        {"_ZNK2ov13CompiledModel5inputERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
         "_ZNK2ov13CompiledModel5inputERKSs"});
    try {
        return get(&compiled, String(name).get());
    } catch (const std::exception&) {
        return nullptr;
    }
}

// States

inline std::vector<Handle> states_of(const Handle& request) {
    static const auto get = find<std::vector<Handle>(const Handle*)>({"_ZN2ov12InferRequest11query_stateEv"});
    return get(&request);
}

inline Handle value_of(const Handle& state) {
    static const auto get = find<Handle(const Handle*)>({"_ZNK2ov13VariableState9get_stateEv"});
    return get(&state);
}

inline std::string name_of(const Handle& state) {
    struct ForeignString {
        const char* text;
        char rest[24];
        ~ForeignString() {
            static const auto destroy_an_old_one = optional<void(ForeignString*)>("_ZNSsD1Ev");
            if (!has_old_strings()) {
                reinterpret_cast<std::string*>(this)->~basic_string();
            } else if (destroy_an_old_one) {
                destroy_an_old_one(this);
            }
        }
    };
    static const auto get = find<ForeignString(const Handle*)>(
        {"_ZNK2ov13VariableState8get_nameB5cxx11Ev", "_ZNK2ov13VariableState8get_nameEv"});
    return get(&state).text;
}

// Tensors

inline Handle input_of(const Handle& request, size_t index) {
    static const auto get = find<Handle(const Handle*, size_t)>({"_ZN2ov12InferRequest16get_input_tensorEm"});
    return get(&request, index);
}

inline Handle output_of(const Handle& request, size_t index) {
    static const auto get = find<Handle(const Handle*, size_t)>({"_ZN2ov12InferRequest17get_output_tensorEm"});
    return get(&request, index);
}

inline const Shape& shape_of(const Handle& tensor) {
    static const auto get = find<const Shape&(const Handle*)>({"_ZNK2ov6Tensor9get_shapeEv"});
    return get(&tensor);
}

inline const void* raw_type_of(const Handle& tensor) {
    static const auto get = find<const void*(const Handle*)>({"_ZNK2ov6Tensor16get_element_typeEv"});
    return get(&tensor);
}

inline std::string type_of(const Handle& tensor) {
    static const auto print = find<void*(std::ostream&, const void*)>({"_ZN2ov7elementlsERSoRKNS0_4TypeE"});
    // A type is one number, and printing it takes longer than a call of a small model.
    static auto& names = *new std::map<int, std::string>;
    static std::mutex lock;
    const void* type = raw_type_of(tensor);
    const std::lock_guard<std::mutex> guard(lock);
    std::string& name = names[*static_cast<const int*>(type)];
    if (name.empty()) {
        std::ostringstream text(std::ios::out);  // the default constructor needs a newer libstdc++
        print(text, type);
        name = text.str();
    }
    return name;
}

inline size_t byte_size_of(const Handle& tensor) {
    static const auto get = find<size_t(const Handle*)>({"_ZNK2ov6Tensor13get_byte_sizeEv"});
    return get(&tensor);
}

// Its bytes, where they lie in one piece in this process's memory; otherwise null.
inline const char* data_of(const Handle& tensor) {
    static const auto is_continuous = find<bool(const Handle*)>({"_ZNK2ov6Tensor13is_continuousEv"});
    // The second takes a type, and with the tensor's own it checks nothing.
    static const auto get = find<const char*(const Handle*, const void*)>(
        {"_ZNK2ov6Tensor4dataEv", "_ZNK2ov6Tensor4dataERKNS_7element4TypeE"});
    try {
        return is_continuous(&tensor) ? get(&tensor, raw_type_of(tensor)) : nullptr;
    } catch (const std::exception&) {  // it lies on a device
        return nullptr;
    }
}

inline void copy_bytes(const Handle& tensor, std::string& bytes) {
    const size_t size = byte_size_of(tensor);
    if (const char* data = size ? data_of(tensor) : "") {
        bytes.assign(data, size);
        return;
    }
    bytes.assign(size, '\0');
    const Shape no_strides;
    Handle copy;
    find<void(Handle*, const void*, const Shape&, void*, const Shape&)>(
        {"_ZN2ov6TensorC1ERKNS_7element4TypeERKNS_5ShapeEPvRKNS_7StridesE"})(
        &copy, raw_type_of(tensor), shape_of(tensor), bytes.data(), no_strides);
    find<void(const Handle*, Handle)>({"_ZNK2ov6Tensor7copy_toES0_"})(&tensor, copy);
}

}  // namespace ov_api
