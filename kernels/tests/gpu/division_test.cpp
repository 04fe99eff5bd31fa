// The division of misses, and the speeds that it goes by, against a model of what each side costs.
#include <numeric>

#include "gpu/kernels.h"
#include "gpu/slot_table.h"
#include "gpu/speed_meter.h"
#include "tests/support.h"

namespace strata::tests {
namespace {

using namespace gpu;

// A layer of Qwen3.8-Flash-Next in Q2_0, with the cache of a 12 GB card.
constexpr int kExperts = 512, kUsed = 10, kSlots = 76, kCpuRoutes = 32 * kExperts;
constexpr size_t kExpertBytes = 1'382'400;

// From gigabytes a second: of the bus, of RAM, and of weights multiplied by one token.
Speeds speeds_of(double bus, double ram, double arithmetic) {
    return {1e-9 / bus, 4e-9 / bus, 1e-9 / ram, 1e-9 / arithmetic, 5e-6};
}

// Draws experts in order of their last use, so that the latest eighth has two routes in three, as in published traces.
class Router {
public:
    Router() : latest_(kExperts) { std::iota(latest_.begin(), latest_.end(), 0); }

    std::vector<int> routes(int tokens) {
        std::vector<int> counts(kExperts);
        for (int token = 0; token < tokens; ++token) {
            for (auto next = latest_.begin(); next != latest_.begin() + kUsed; ++next) {
                const auto chosen = next + long((latest_.end() - next) * std::pow(generator() / 0x1p32, 5.2));
                std::rotate(next, chosen, chosen + 1);
                ++counts[*next];
            }
        }
        return counts;
    }

private:
    std::vector<int> latest_;
};

template <class Test>
double cost(const std::vector<Miss>& misses, const Speeds& speeds, Test is_uploaded) {
    double bus = 0, cpu = 0;
    for (size_t index = 0; index < misses.size(); ++index) {
        if (is_uploaded(index)) {
            bus += speeds.upload(misses[index].where);
        } else {
            cpu += speeds.cpu_read + misses[index].routes * speeds.cpu_route;
        }
    }
    return std::max(bus, cpu);
}

double cost(const std::vector<Miss>& misses, const Speeds& speeds, const Division& division) {
    check(division.uploaded.size() + division.computed.size() == misses.size(), "each miss should go to one side");
    return cost(misses, speeds, [&](size_t index) {
        return std::count(division.uploaded.begin(), division.uploaded.end(), misses[index].expert);
    });
}

// With none of the engine's limits. All misses must cost the same to upload.
double least_cost(std::vector<Miss> misses, const Speeds& speeds) {
    std::sort(misses.begin(), misses.end(), [](Miss one, Miss other) { return one.routes > other.routes; });
    double least = INFINITY;
    for (size_t count = 0; count <= misses.size(); ++count) {
        least = std::min(least, cost(misses, speeds, [=](size_t index) { return index < count; }));
    }
    return least;
}

// The cost of the engine's division over the least possible, for one batch on a cache that has been following the text.
double excess(int tokens, const Speeds& speeds) {
    Router router;
    SlotTable table{std::vector<float>(kExperts)};
    for (int token = 0; token < 200; ++token) table.note(router.routes(1), 1);
    table.fill(kSlots);
    const std::vector<int> routes = router.routes(tokens);
    std::vector<Miss> misses;
    for (const int expert : table.misses(routes)) misses.push_back({expert, routes[expert], Whereabouts::Pinned});
    const Division division = tokens <= longest_short_batch(speeds, kSlots, kUsed)
                                  ? divide_short(misses, speeds, std::min(kMostFetches, table.spare_slots(routes)))
                                  : divide_staged(misses, speeds, kCpuRoutes);
    return misses.empty() ? 1 : cost(misses, speeds, division) / least_cost(misses, speeds);
}

void test_every_batch_size() {
    double worst = 0;
    for (const Speeds& speeds : {speeds_of(25, 50, 200), speeds_of(12, 40, 100), speeds_of(6, 80, 400),
                                 speeds_of(50, 80, 400), speeds_of(25, 25, 50), speeds_of(50, 30, 60)}) {
        for (int tokens = 1; tokens <= 3000;
             tokens = std::min(tokens + 1 + tokens / 40 * 8, std::max(3000, tokens + 1))) {
            const double ratio = excess(tokens, speeds);
            check(ratio < 1.1, std::to_string(tokens) + " tokens cost " + std::to_string(ratio) + " times the least");
            worst = std::max(worst, ratio);
        }
    }
    std::printf("The worst division costs %.3f times the best\n", worst);
}

void test_against_every_subset() {
    for (int round = 0; round < 200; ++round) {
        const Speeds speeds = speeds_of(3 + generator() % 50, 20 + generator() % 60, 50 + generator() % 400);
        std::vector<Miss> misses;
        for (int expert = 0; expert < 1 + round % 10; ++expert) {
            misses.push_back({expert, int(1 + generator() % 30), Whereabouts(generator() % 2)});
        }
        Speeds staged = speeds;
        staged.pinned_upload *= kStagedUploadCost;
        staged.unpinned_upload *= kStagedUploadCost;
        double least = INFINITY;
        for (unsigned subset = 0; subset < 1u << misses.size(); ++subset) {
            least = std::min(least, cost(misses, staged, [=](size_t index) { return subset >> index & 1; }));
        }
        check(cost(misses, staged, divide_staged(misses, speeds, kCpuRoutes)) < least * 1.001,
              "no subset should cost less");
    }
}

void test_guesses() {
    const std::vector<Whereabouts> absent(kExperts - kSlots, Whereabouts::Pinned);
    const Speeds speeds = speeds_of(25, 50, 200);
    check(count_guesses(absent, speeds, kExpertBytes, 600, kUsed) == 54, "guesses should fill the GPU's 3 ms");
    check(count_guesses(absent, speeds, kExpertBytes, 8192, kUsed) == absent.size(), "a long batch should hide all");
    check(count_guesses(absent, speeds_of(1e6, 50, 200), kExpertBytes, 40, kUsed) == 25, "few tokens use few experts");
}

void test_meter() {
    const Speeds real = speeds_of(25, 50, 200);
    SpeedMeter meter;
    for (int sample = 0; sample < 8; ++sample) {
        const double disturbance = sample < 3 ? 5e9 : 1e9;  // and nanoseconds
        const auto note_cpu = [&](int experts, int routes) {
            const double seconds = (experts * real.cpu_read + routes * real.cpu_route) * kExpertBytes;
            meter.note_cpu(uint64_t(seconds * disturbance), kExpertBytes, experts, routes);
        };
        note_cpu(5, 5);
        note_cpu(200, 2000 + sample);
        meter.note_upload(Whereabouts::Pinned, uint64_t(real.pinned_upload * kExpertBytes * disturbance), kExpertBytes);
        meter.note_gpu(uint64_t(256 * real.gpu_token * disturbance), 256);
    }
    const Speeds found = meter.speeds();
    for (const auto figure : {&Speeds::pinned_upload, &Speeds::cpu_read, &Speeds::cpu_route, &Speeds::gpu_token}) {
        check(std::fabs(found.*figure / real.*figure - 1) < 0.01, "the meter should find each speed");
    }
    check(found.unpinned_upload == 0, "and none that it has not seen");
}

}  // namespace

void test_division() {
    test_every_batch_size();
    test_against_every_subset();
    test_guesses();
    test_meter();
}

}  // namespace strata::tests
