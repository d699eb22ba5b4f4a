// Noticing that a model's weights change after its compile. `python_recorder/weights.py` is its twin.
#pragma once

#include <sys/uio.h>

#include <atomic>

#include "openvino.h"

// Only the start of each constant is watched, which is what an allocator or a new value overwrites.
constexpr size_t WATCHED_BYTES = 256, MOST_WATCHED_CONSTANTS = 1024;
// For all the models of a process. A watch keeps weights in memory that the device may have no more use for.
constexpr size_t MOST_HELD_BYTES = 512 << 20;

class WeightWatch {
  public:
    // While `model` is held, OpenVINO frees none of its constants. So any that changes is memory of the program's.
    WeightWatch(ov_api::Model model, const std::vector<std::string_view>& constants) {
        size_t total = 0;
        for (const std::string_view each : constants) total += each.size();
        if (held_bytes + total > MOST_HELD_BYTES) return;
        model_ = std::move(model);
        held_bytes += size_ = total;
        const size_t step = constants.size() / MOST_WATCHED_CONSTANTS + 1;
        for (size_t at = 0; at < constants.size(); at += step) {
            const std::string_view start = constants[at].substr(0, WATCHED_BYTES);
            if (std::string before = read(start); !before.empty()) watched_.emplace_back(start, std::move(before));
        }
    }
    WeightWatch(const WeightWatch&) = delete;
    ~WeightWatch() { held_bytes -= size_; }

    bool is_watching() const { return !watched_.empty(); }

    size_t changed_constants() const {
        size_t count = 0;
        for (const auto& [start, before] : watched_) count += read(start) != before;
        return count;
    }

  private:
    // The kernel makes the copy, since memory that was freed may be unmapped. Then the result is empty.
    static std::string read(std::string_view memory) {
        std::string bytes(memory.size(), '\0');
        const iovec to{bytes.data(), bytes.size()}, from{const_cast<char*>(memory.data()), memory.size()};
        return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == static_cast<ssize_t>(bytes.size()) ? bytes : "";
    }

    static inline std::atomic<size_t> held_bytes{0};
    ov_api::Model model_;
    size_t size_ = 0;
    std::vector<std::pair<std::string_view, std::string>> watched_;
};
