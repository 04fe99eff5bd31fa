// Checks and times the expert kernel on the first GPU, with nothing but nvcc. docs/memory.md has the command.
//
// The reference is a plain sum on the host, over the same unpacking functions. The tests hold those to ggml's.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "cuda/card.cuh"

// The real tables come from ggml. Any others exercise the same look-ups.
void strata::cpu::read_codebooks(Codebooks& books) {
    std::minstd_rand generator;
    std::generate_n(reinterpret_cast<uint8_t*>(&books), sizeof books, [&] { return uint8_t(generator() % 32); });
}

namespace strata::cuda {
namespace {

// The shape of Qwen3.8-Flash-Next's experts. There are enough slots to overflow a GPU's cache.
constexpr int kHidden = 2560, kWidth = 640, kUsed = 10, kSlots = 80, kDistinctExperts = 3;
constexpr double kLargestError = 1e-4;

struct Format {
    const char* name;
    ggml::Type type;
    Run (*unpack)(const uint8_t*, int, const Codebooks&);
    int block_columns, block_bytes;
};

#define STRATA_FORMAT(name, function, columns, bytes) {#name, ggml::Type::name, function, columns, bytes},
const Format kFormats[] = {STRATA_GPU_TYPES(STRATA_FORMAT)};

std::mt19937 generator(7);
Codebooks books;

// Random bytes, redrawn until the weights are moderate.
std::vector<uint8_t> draw_block(const Format& format) {
    std::vector<uint8_t> block(format.block_bytes);
    while (true) {
        for (uint8_t& byte : block) byte = uint8_t(generator());
        float squares = 0;
        for (int n = 0; n < format.block_columns / 8; ++n) {
            for (const float weight : format.unpack(block.data(), n, books).weights) squares += weight * weight;
        }
        if (const float mean = squares / format.block_columns; mean > 1e-5f && mean < 1e-3f) return block;
    }
}

class Trial {
public:
    // The down rows are too short for a block of 256, so those types get Q2_0 there, as in the real model.
    explicit Trial(const Format& format)
        : formats_{&format, &format, kWidth % format.block_columns ? &kFormats[0] : &format},
          files_(describe()),
          layer_{files_, SlotLayout(files_), tiers::SlotTable(0, 0), device_memory(kSlots * SlotLayout(files_).bytes)} {
        for (std::vector<uint8_t>& expert : experts_) expert = draw_expert();
        const Stream stream;
        for (int slot = 0; slot < kSlots; ++slot) {
            stream.upload(layer_.slot(slot), experts_[slot % kDistinctExperts].data(), layer_.layout.bytes);
        }
        stream.wait();
    }

    // Prints one line, and returns whether the results are right.
    bool run(Launcher& launcher, int tokens, int rounds) {
        std::vector<float> inputs(tokens * kHidden);
        for (float& value : inputs) value = std::normal_distribution<float>()(generator);
        cpu::ExpertBlock block{};
        block.gating = {1, INFINITY, 0};
        block.tokens = tokens;
        block.inputs = {inputs.data(), kHidden * sizeof(float)};
        std::vector<Route> routes(tokens * kUsed);
        std::vector<double> times;
        const float* results = nullptr;
        const auto slot_of = [&](int round, size_t route) { return int((round * routes.size() + route) % kSlots); };
        for (int round = 0; round < rounds; ++round) {
            for (size_t n = 0; n < routes.size(); ++n) routes[n] = {layer_.slot(slot_of(round, n)), int(n) / kUsed, 0};
            const auto start = std::chrono::steady_clock::now();
            launcher.start(layer_, block, routes);
            results = launcher.finish();
            times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        }
        double error = 0, size = 0;
        for (size_t route = 0; route < routes.size(); ++route) {
            const int expert = slot_of(rounds - 1, route) % kDistinctExperts;
            for (const double expected : reference(expert, block.inputs.at(routes[route].token))) {
                error += std::pow(*results++ - expected, 2);
                size += expected * expected;
            }
        }
        std::sort(times.begin(), times.end());
        const double seconds = times[rounds / 2], relative = std::sqrt(error / size);
        std::printf("%-8s %6d %8.1e %10.0f %7.1f  %s\n", formats_[0]->name, tokens, relative, seconds * 1e6,
                    routes.size() * layer_.layout.bytes / seconds / 1e9, relative < kLargestError ? "ok" : "WRONG");
        return relative < kLargestError;
    }

private:
    tiers::LayerFiles describe() const {
        tiers::LayerFiles files;
        for (int role = 0; role < cpu::kRoles; ++role) {
            tiers::Stack& stack = files.stacks[role];
            stack.type = formats_[role]->type;
            stack.rows = role == cpu::kDown ? kHidden : kWidth;
            stack.columns = role == cpu::kDown ? kWidth : kHidden;
            stack.row_bytes = stack.columns / formats_[role]->block_columns * formats_[role]->block_bytes;
        }
        return files;
    }

    std::vector<uint8_t> draw_expert() const {
        std::vector<uint8_t> expert(layer_.layout.bytes);
        for (int role = 0; role < cpu::kRoles; ++role) {
            std::vector<uint8_t> pool[64];
            for (std::vector<uint8_t>& block : pool) block = draw_block(*formats_[role]);
            for (size_t done = 0; done < files_.stacks[role].bytes(); done += pool[0].size()) {
                std::memcpy(&expert[layer_.layout.matrices[role].offset + done], pool[generator() % 64].data(),
                            pool[0].size());
            }
        }
        return expert;
    }

    std::vector<double> multiply(int expert, int role, const std::vector<double>& input) const {
        const Matrix& matrix = layer_.layout.matrices[role];
        std::vector<double> totals(matrix.rows);
        for (int row = 0; row < matrix.rows; ++row) {
            for (int n = 0; n < matrix.columns / 8; ++n) {
                const Run run =
                    formats_[role]->unpack(&experts_[expert][matrix.offset + row * matrix.row_bytes], n, books);
                for (int c = 0; c < 8; ++c) totals[row] += run.weights[c] * input[8 * n + c];
            }
        }
        return totals;
    }

    std::vector<double> reference(int expert, const float* values) const {
        const std::vector<double> input(values, values + kHidden), gates = multiply(expert, cpu::kGate, input);
        std::vector<double> hidden = multiply(expert, cpu::kUp, input);
        for (int row = 0; row < kWidth; ++row) hidden[row] *= gates[row] / (1 + std::exp(-gates[row]));
        return multiply(expert, cpu::kDown, hidden);
    }

    const Format* formats_[cpu::kRoles];
    tiers::LayerFiles files_;
    CachedLayer layer_;
    std::vector<uint8_t> experts_[kDistinctExperts];
};

bool check_all(int rounds) {
    check(cudaSetDevice(0), "select the GPU");
    cpu::read_codebooks(books);
    Launcher launcher(kHidden, kWidth, kHidden);
    std::printf("%-8s %6s %8s %10s %7s\n", "type", "tokens", "error", "us a layer", "GB/s");
    bool right = true;
    for (const Format& format : kFormats) {
        Trial trial(format);
        for (const int tokens : {1, 4}) right &= trial.run(launcher, tokens, rounds);
    }
    return right;
}

}  // namespace
}  // namespace strata::cuda

// The argument, if any, is the number of rounds to take the median of.
int main(int count, char** arguments) {
    try {
        return !strata::cuda::check_all(count > 1 ? std::max(1, std::atoi(arguments[1])) : 200);
    } catch (const std::runtime_error& error) {
        std::fprintf(stderr, "%s. Check that nvidia-smi lists a GPU.\n", error.what());
        return 2;
    }
}
