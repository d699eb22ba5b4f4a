// Writing a capture. docs/programs.md has its format. Many processes write one capture at once, and any may die.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>
#include <streambuf>
#include <string>
#include <string_view>
#include <vector>

namespace store {

// A function, so that the text outlives the program's own static objects.
inline std::string& folder() {
    static auto* path = new std::string;
    return *path;
}

struct NoRoom : std::runtime_error {
    NoRoom() : std::runtime_error("the capture is full") {}
};

// JSON

inline std::string hex(std::string_view bytes) {
    std::string text;
    for (const unsigned char byte : bytes) text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return text;
}

inline std::string quoted(std::string_view text) {
    std::string found = "\"";
    for (const char c : text) {
        const bool is_special = c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ';
        if (is_special) {
            found += "\\u00" + hex({&c, 1});
        } else {
            found += c;
        }
    }
    return found + '"';
}

inline std::string joined(char open, const std::vector<std::string>& items, char close) {
    std::string text(1, open);
    for (const std::string& item : items) text.append(text.size() > 1 ? "," : "").append(item);
    return text + close;
}

inline std::string array(const std::vector<std::string>& items) { return joined('[', items, ']'); }

// The values are JSON already.
using Fields = std::vector<std::pair<std::string, std::string>>;

inline std::string object(const Fields& fields) {
    std::vector<std::string> items;
    for (const auto& [key, value] : fields) items.push_back(store::quoted(key) + ":" + value);
    return joined('{', items, '}');
}

inline std::string object_of_texts(const std::map<std::string, std::string>& texts) {
    Fields fields;
    for (const auto& [key, value] : texts) fields.emplace_back(key, store::quoted(value));
    return object(fields);
}

// Files. None stays open, since a program may close descriptors that it doesn't know, and reuse their numbers.

class File {
  public:
    File(const std::string& name, int flags) : descriptor(open((folder() + "/" + name).c_str(), flags | O_CLOEXEC, 0666)) {
        if (descriptor < 0) throw std::runtime_error(name + ": " + std::strerror(errno));
    }
    File(const File&) = delete;
    ~File() { close(descriptor); }

    void write_all(std::string_view bytes) const {
        while (!bytes.empty()) {
            const ssize_t written = write(descriptor, bytes.data(), bytes.size());
            if (written < 0 && errno != EINTR) throw std::runtime_error(std::strerror(errno));
            bytes.remove_prefix(written > 0 ? written : 0);
        }
    }

    const int descriptor;
};

// Some room is spared, so that a full capture can still say so.
constexpr size_t SPARED = 32768;

// The file `room` holds the bytes that are left. They change unless fewer than `least` would be.
inline bool change_room(int64_t change, int64_t least) {
    const File file("room", O_RDWR);
    while (flock(file.descriptor, LOCK_EX) != 0 && errno == EINTR) {
    }
    int64_t left = 0;
    const bool is_read = pread(file.descriptor, &left, sizeof left, 0) == sizeof left;
    left += change;
    const bool is_changed = is_read && left >= least && pwrite(file.descriptor, &left, sizeof left, 0) > 0;
    flock(file.descriptor, LOCK_UN);  // a child that was forked meanwhile shares the lock
    return is_changed;
}

inline void take_room(size_t size, size_t spared = SPARED) {
    if (!change_room(-static_cast<int64_t>(size), spared)) throw NoRoom();
}

inline void give_back_room(size_t size) { change_room(size, 0); }

inline void add_event(const char* kind, Fields fields, bool is_urgent = false) {
    fields.insert(fields.begin(), {"event", store::quoted(kind)});
    const std::string line = object(fields) + "\n";
    take_room(line.size(), is_urgent ? 0 : SPARED);
    File("events.jsonl", O_WRONLY | O_APPEND | O_CREAT).write_all(line);
}

// 128 bits that tell contents apart. It need not withstand an attacker, and must keep up with the disk.
inline std::array<uint64_t, 2> hash(std::string_view bytes, uint64_t seed = 0) {
    uint64_t lanes[2] = {bytes.size() ^ seed, ~bytes.size()};
    const auto mix = [&](const char* block) {
        uint64_t words[2];
        std::memcpy(words, block, sizeof words);
        const unsigned __int128 first = static_cast<unsigned __int128>(lanes[0] ^ words[0]) * 0x9e3779b97f4a7c15;
        const unsigned __int128 second = static_cast<unsigned __int128>(lanes[1] ^ words[1]) * 0xd1b54a32d192ed03;
        lanes[0] = static_cast<uint64_t>(first) + static_cast<uint64_t>(second >> 64) + 1;
        lanes[1] = static_cast<uint64_t>(second) + static_cast<uint64_t>(first >> 64);
    };
    for (; bytes.size() >= sizeof lanes; bytes.remove_prefix(sizeof lanes)) mix(bytes.data());
    char rest[sizeof lanes] = {};
    bytes.copy(rest, sizeof rest);
    mix(rest);
    // Two more rounds bring every bit of the last block into each half.
    const char nothing[sizeof lanes] = {};
    mix(nothing), mix(nothing);
    return {lanes[0], lanes[1]};
}

inline std::string digest(std::string_view bytes) {
    const auto lanes = hash(bytes);
    return hex({reinterpret_cast<const char*>(lanes.data()), sizeof lanes});
}

// The JSON that refers to these bytes. Equal contents share one file, which appears whole or not at all.
inline std::string add_blob(std::string_view bytes) {
    constexpr size_t most_inline = 256;
    const std::string size = std::to_string(bytes.size());
    if (bytes.size() <= most_inline) return object({{"size", size}, {"hex", store::quoted(hex(bytes))}});
    const std::string name = digest(bytes), path = folder() + "/blobs/" + name;
    if (access(path.c_str(), F_OK) != 0) {
        static std::atomic<unsigned> count;
        take_room(bytes.size());
        const std::string partial = "blobs/.partial-" + std::to_string(getpid()) + "-" + std::to_string(count++);
        File(partial, O_WRONLY | O_CREAT | O_TRUNC).write_all(bytes);
        if (rename((folder() + "/" + partial).c_str(), path.c_str()) != 0) throw std::runtime_error(std::strerror(errno));
    }
    return object({{"size", size}, {"file", store::quoted(name)}});
}

// Takes a model's weights. Each large constant becomes a blob of its own, which other forms of the model then share.
class Weights : public std::streambuf {
  public:
    std::string pieces() {
        flush_small_ones();
        return array(pieces_);
    }

    // Where each constant lay.
    std::vector<std::string_view> constants;

  private:
    std::streamsize xsputn(const char* data, std::streamsize count) override {
        constants.emplace_back(data, count);
        return add(data, count);
    }

    std::streamsize add(const char* data, std::streamsize count) {
        constexpr std::streamsize least_for_a_blob = 16384;
        if (count < least_for_a_blob) {
            small_ones_.append(data, count);
        } else {
            flush_small_ones();
            pieces_.push_back(add_blob({data, static_cast<size_t>(count)}));
        }
        written_ += count;
        return count;
    }

    int_type overflow(int_type c) override {
        const char byte = static_cast<char>(c);
        if (c != traits_type::eof()) add(&byte, 1);
        return traits_type::not_eof(c);
    }

    pos_type seekoff(off_type offset, std::ios_base::seekdir from, std::ios_base::openmode) override {
        return offset == 0 && from == std::ios_base::cur ? written_ : -1;
    }

    void flush_small_ones() {
        if (!small_ones_.empty()) pieces_.push_back(add_blob(small_ones_));
        small_ones_.clear();
    }

    std::vector<std::string> pieces_;
    std::string small_ones_;
    off_type written_ = 0;
};

}  // namespace store
