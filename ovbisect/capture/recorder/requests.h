// Following each infer request, and choosing the calls to keep. `wrappers.py` makes the same choice in Python.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "openvino.h"
#include "store.h"

// For each model: its first calls; or with state, the first calls after each of the first resets.
constexpr size_t FIRST_CALLS = 8, FIRST_RUNS = 3, FIRST_STEPS = 10;
constexpr size_t MOST_NEW_SHAPES = 16, MOST_ODD_CALLS = 8;
// For the inputs of calls that were not kept, and that a later one may need.
constexpr size_t MOST_HISTORY_BYTES = 256 << 20;

inline std::atomic<size_t> history_bytes;

inline std::string new_id() {
    static std::atomic<size_t> count;
    // A process that calls exec keeps its number.
    static const std::string start = std::to_string(std::chrono::steady_clock::now().time_since_epoch().count() % 999983);
    return std::to_string(getpid()) + "." + start + "." + std::to_string(count++);
}

struct Tensor {
    std::string type, bytes;
    ov_api::Shape shape;
    const char* fed = nullptr;
    bool is_left_out = false;

    static Tensor copy_of(const ov_api::Handle& tensor) {
        Tensor copy{ov_api::type_of(tensor), "", ov_api::shape_of(tensor)};
        ov_api::copy_bytes(tensor, copy.bytes);
        return copy;
    }

    // OpenVINO takes several tensors for one input only along the first axis.
    static Tensor batch_of(const std::vector<ov_api::Handle>& tensors) {
        Tensor batch = copy_of(tensors.front());
        for (size_t at = 1; at < tensors.size(); ++at) batch.bytes += copy_of(tensors[at]).bytes;
        batch.shape.at(0) *= tensors.size();
        batch.fed = "shared";
        return batch;
    }

    std::string json() const {
        if (is_left_out) return "null";
        std::vector<std::string> sizes;
        for (const size_t size : shape) sizes.push_back(std::to_string(size));
        store::Fields fields{{"type", store::quoted(type)}, {"shape", store::array(sizes)}, {"data", store::add_blob(bytes)}};
        if (fed) fields.emplace_back("fed", store::quoted(fed));
        return store::object(fields);
    }
};

inline std::string json_of(const std::vector<Tensor>& tensors) {
    std::vector<std::string> items;
    for (const Tensor& tensor : tensors) items.push_back(tensor.json());
    return store::array(items);
}

// Whether any number has every bit of its exponent set.
template <typename Bits>
bool has_full_exponent(const char* data, size_t size, Bits exponent) {
    Bits found = 0;
    for (size_t at = 0; at + sizeof(Bits) <= size; at += sizeof(Bits)) {
        Bits bits;
        std::memcpy(&bits, data + at, sizeof bits);
        found |= (bits & exponent) == exponent;
    }
    return found;
}

inline bool has_nan_or_inf(const ov_api::Handle& tensor) {
    const size_t size = ov_api::byte_size_of(tensor);
    const char* data = size ? ov_api::data_of(tensor) : nullptr;
    if (!data) return false;
    const std::string type = ov_api::type_of(tensor);
    if (type == "f32") return has_full_exponent<uint32_t>(data, size, 0x7f800000);
    if (type == "f16") return has_full_exponent<uint16_t>(data, size, 0x7c00);
    if (type == "bf16") return has_full_exponent<uint16_t>(data, size, 0x7f80);
    return type == "f64" && has_full_exponent<uint64_t>(data, size, 0x7ff0000000000000);
}

struct Call {
    size_t number = 0, run = 0, step = 0;
    bool is_async = false;
    std::vector<Tensor> inputs;
    std::vector<std::pair<std::string, Tensor>> state_writes;
    bool has_partial_reset = false;
    bool is_written = false;

    size_t bytes() const {
        size_t total = 0;
        for (const Tensor& tensor : inputs) total += tensor.bytes.size() + sizeof tensor;
        for (const auto& write : state_writes) total += write.second.bytes.size();
        return total;
    }
};

enum class Role { ORDINARY, PAGED_CACHE, PAST_LENGTHS };

struct Model {
    const std::string id = new_id();
    // False for one whose calls are only counted: it takes text, or it could not be stored.
    bool is_recorded = false;
    bool has_state = false;
    std::vector<Role> inputs;
    std::vector<const void*> input_nodes;
    size_t outputs = 0;

    std::mutex lock;
    size_t calls = 0, runs = 0, odd_calls = 0, without_room = 0;
    std::set<std::vector<ov_api::Shape>> shapes;

    void write_count() const {
        const store::Fields fields{{"model", store::quoted(id)},
                                   {"process", std::to_string(getpid())},
                                   {"calls", std::to_string(calls)},
                                   {"without_room", std::to_string(without_room)}};
        store::add_event("count", fields, true);
    }
};

class Request {
  public:
    explicit Request(std::shared_ptr<Model> model) : model_(std::move(model)) {}
    ~Request() { forget_history(); }

    // Hold this around every other member.
    std::mutex lock;

    // What the program does between calls

    void note_tensor(const ov_api::Handle& tensor, bool is_the_programs) {
        if (tensors_.size() > MOST_TENSORS) forget_old_tensors();
        auto& known = tensors_[tensor.impl.get()];
        known = {known.first || is_the_programs, calls_};
    }

    void note_batch(const void* node, const std::vector<ov_api::Handle>& tensors) {
        for (size_t index = 0; index < model_->input_nodes.size(); ++index) {
            if (model_->input_nodes[index] == node) batches_[index] = tensors;
        }
    }

    void note_states(size_t count) { state_count_ = count; }
    void note_reset() { is_reset_ = true, state_writes_.clear(), reset_states_.clear(); }
    void note_reset_of(const void* state) {
        reset_states_.insert(state);
        if (reset_states_.size() == state_count_) note_reset();
    }
    void note_write(std::string variable, const ov_api::Handle& tensor) {
        state_writes_.emplace_back(std::move(variable), Tensor::copy_of(tensor));
    }

    // Calls

    void begin(const ov_api::Handle& request, bool is_async) {
        const bool is_first = count_call() <= FIRST_CALLS;
        if (running_) finish(nullptr, nullptr);  // nobody waited for it
        if (!model_->is_recorded) return;
        // Until the call has been read whole, the history has a gap.
        const bool had_history = std::exchange(has_history_, false);
        Call call = new_call(request, is_async);
        has_history_ = had_history || call.step == 0;
        running_ = std::move(call);
        if (model_->has_state ? running_->run < FIRST_RUNS && running_->step < FIRST_STEPS : is_first) {
            keep("first");
        } else if (running_->step == 0 && has_new_shapes()) {
            keep("shape");
        }
    }

    // `request` is null if the outputs can't be read, and `error` is what the call threw.
    void finish(const ov_api::Handle* request, const char* error) {
        if (!running_) return;
        struct Done {
            Request& request;
            ~Done() { request.remember(); }
        } done{*this};
        if (!running_->is_written && (error || (request && has_odd_outputs(*request))) && is_among_the_first_odd_ones()) {
            keep(error ? "failed" : "non-finite");
        }
        if (running_->is_written && (request || error)) counting_lack_of_room([&] { write_result(request, error); });
    }

  private:
    static constexpr size_t MOST_TENSORS = 4096;

    size_t count_call() {
        const std::lock_guard<std::mutex> guard(model_->lock);
        const size_t count = ++model_->calls;
        // The process may never exit in an orderly way.
        if ((count & (count - 1)) == 0) model_->write_count();
        return count;
    }

    Call new_call(const ov_api::Handle& request, bool is_async) {
        Call call;
        call.number = calls_++;
        call.is_async = is_async;
        bool starts_anew = std::exchange(is_reset_, false) || !model_->has_state;
        for (size_t index = 0; index < model_->inputs.size(); ++index) {
            const Role role = model_->inputs[index];
            Tensor tensor;
            // The caches of PagedAttention follow from the earlier calls, and can be most of the memory.
            tensor.is_left_out = role == Role::PAGED_CACHE;
            if (!tensor.is_left_out) tensor = read_input(request, index);
            starts_anew |= role == Role::PAST_LENGTHS && tensor.bytes.find_first_not_of('\0') == std::string::npos;
            call.inputs.push_back(std::move(tensor));
        }
        if (starts_anew && model_->has_state) {
            const std::lock_guard<std::mutex> guard(model_->lock);
            run_ = model_->runs++;
            forget_history();
        }
        steps_ = starts_anew ? 0 : steps_ + 1;
        call.run = run_;
        call.step = steps_;
        call.state_writes = std::exchange(state_writes_, {});
        call.has_partial_reset = !starts_anew && !reset_states_.empty();
        reset_states_.clear();
        return call;
    }

    Tensor read_input(const ov_api::Handle& request, size_t index) {
        ov_api::Handle handle;
        try {
            handle = ov_api::input_of(request, index);
        } catch (const std::exception&) {  // OpenVINO gives no tensor for an input that was set as several
            if (batches_[index].empty()) throw;
            return Tensor::batch_of(batches_[index]);
        }
        batches_.erase(index);
        Tensor tensor = Tensor::copy_of(handle);
        const auto known = tensors_.find(handle.impl.get());
        tensor.fed = known == tensors_.end() ? "never" : known->second.first ? "shared" : "copied";
        if (known != tensors_.end()) known->second.second = calls_;
        return tensor;
    }

    void forget_old_tensors() {
        for (auto each = tensors_.begin(); each != tensors_.end();) {
            each = each->second.second < calls_ ? tensors_.erase(each) : std::next(each);
        }
    }

    bool has_new_shapes() {
        std::vector<ov_api::Shape> shapes;
        for (const Tensor& tensor : running_->inputs) shapes.push_back(tensor.shape);
        const std::lock_guard<std::mutex> guard(model_->lock);
        return model_->shapes.size() < FIRST_CALLS + MOST_NEW_SHAPES && model_->shapes.insert(shapes).second;
    }

    bool has_odd_outputs(const ov_api::Handle& request) const {
        for (size_t index = 0; index < model_->outputs; ++index) {
            if (has_nan_or_inf(ov_api::output_of(request, index))) return true;
        }
        return false;
    }

    bool is_among_the_first_odd_ones() {
        const std::lock_guard<std::mutex> guard(model_->lock);
        return model_->odd_calls++ < MOST_ODD_CALLS;
    }

    // A call is written before it runs where that can be, so that a crash in it leaves its inputs.
    void keep(const char* why) {
        if (running_->step == 0) has_new_shapes();
        counting_lack_of_room([&] {
            if (model_->has_state && !has_history_) throw store::NoRoom();
            // Without state, only a call that went wrong may owe that to the one before it.
            const bool needs_history = model_->has_state || (std::strcmp(why, "first") && std::strcmp(why, "shape"));
            for (; needs_history && !history_.empty(); history_.pop_front()) {
                write_call(history_.front(), "history");
                history_bytes -= history_.front().bytes();
            }
            write_call(*running_, why);
            running_->is_written = true;
        });
    }

    template <typename Work>
    void counting_lack_of_room(Work work) {
        try {
            work();
        } catch (const store::NoRoom&) {
            const std::lock_guard<std::mutex> guard(model_->lock);
            if (++model_->without_room == 1) model_->write_count();
        }
    }

    void remember() {
        if (!model_->has_state) forget_history();
        if (!running_->is_written) {
            if (has_history_ && history_bytes + running_->bytes() <= MOST_HISTORY_BYTES) {
                history_bytes += running_->bytes();
                history_.push_back(std::move(*running_));
            } else {
                forget_history();
                has_history_ = false;
            }
        }
        running_.reset();
    }

    void forget_history() {
        for (const Call& call : history_) history_bytes -= call.bytes();
        history_.clear();
    }

    void write_call(const Call& call, const char* why) const {
        store::Fields writes;
        for (const auto& [variable, tensor] : call.state_writes) writes.emplace_back(variable, tensor.json());
        store::add_event("call", {{"model", store::quoted(model_->id)},
                                  {"request", store::quoted(id_)},
                                  {"number", std::to_string(call.number)},
                                  {"step", std::to_string(call.step)},
                                  {"why", store::quoted(why)},
                                  {"is_async", call.is_async ? "true" : "false"},
                                  {"has_partial_reset", call.has_partial_reset ? "true" : "false"},
                                  {"state_writes", store::object(writes)},
                                  {"inputs", json_of(call.inputs)}});
    }

    void write_result(const ov_api::Handle* request, const char* error) {
        std::vector<Tensor> outputs;
        std::vector<std::string> changed;
        for (size_t index = 0; !error && index < model_->outputs; ++index) {
            outputs.push_back(Tensor::copy_of(ov_api::output_of(*request, index)));
        }
        for (size_t index = 0; !error && index < running_->inputs.size(); ++index) {
            const Tensor& before = running_->inputs[index];
            if (!before.is_left_out && read_input(*request, index).bytes != before.bytes) {
                changed.push_back(std::to_string(index));
            }
        }
        store::add_event("result", {{"request", store::quoted(id_)},
                                    {"number", std::to_string(running_->number)},
                                    {"error", store::quoted(error ? error : "")},
                                    {"changed_inputs", store::array(changed)},
                                    {"outputs", json_of(outputs)}});
    }

    const std::shared_ptr<Model> model_;
    const std::string id_ = new_id();
    // The tensors that the program has had in its hands: whether each is its own, and the last call that it served.
    std::map<const void*, std::pair<bool, size_t>> tensors_;
    std::map<size_t, std::vector<ov_api::Handle>> batches_;
    size_t calls_ = 0, run_ = 0, steps_ = 0, state_count_ = 0;
    bool is_reset_ = true, has_history_ = true;
    std::set<const void*> reset_states_;
    std::vector<std::pair<std::string, Tensor>> state_writes_;
    std::optional<Call> running_;
    std::deque<Call> history_;
};
