// Where each layer's experts are in the model's files. The disk and GPU tiers read them from there, and not through
// the mapping, so that a failed read is an error and the pages don't pile up in RAM.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cpu/experts.h"

namespace strata::tiers {

constexpr size_t kPage = 4096;

// Larger batches use nearly every expert. They go to the GPU whole, or wait on the disk in any case.
constexpr int kMostDividedTokens = 32;

constexpr size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// Safe to read from several threads. Its methods throw std::runtime_error.
class File {
public:
    // An uncached file bypasses the system's cache where it can. Its reads must then be in whole, aligned pages.
    File(const std::string& path, bool cached);
    File(const File&) = delete;
    ~File();

    // Reads `size` bytes, or as few as `least` if the file ends there.
    void read(uint8_t* destination, uint64_t offset, size_t size, size_t least) const;

    bool is_cached() const { return is_cached_; }

    // Its descriptor if it was opened with O_DIRECT, or else -1.
    int direct_descriptor() const { return direct_ ? int(handle_) : -1; }

private:
    std::string path_;
    bool is_cached_;
    intptr_t handle_;
    bool direct_ = false;
    [[maybe_unused]] bool drops_pages_ = false;  // only on Linux
};

using cpu::kDown, cpu::kGate, cpu::kRoles, cpu::kUp;

// One matrix of every expert in a layer. It has no rows if they have none in that role.
struct Stack {
    std::string path;
    uint64_t offset = 0;  // of expert 0's matrix
    size_t stride = 0;    // to the next expert's
    ggml::Type type{};
    int rows = 0;
    int columns = 0;
    size_t row_bytes = 0;

    size_t bytes() const { return rows * row_bytes; }
    uint64_t start(int expert) const { return offset + expert * stride; }
};

struct LayerFiles {
    Stack stacks[kRoles];
    int experts = 0;
};

using Catalog = std::map<int, LayerFiles>;

// Each file of a catalog, opened once.
class Files {
public:
    Files(const Catalog& catalog, bool cached);
    const File& of(const Stack& stack) const { return *files_.at(stack.path); }

private:
    std::map<std::string, std::unique_ptr<File>> files_;
};

}  // namespace strata::tiers
