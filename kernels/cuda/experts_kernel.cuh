// Gate, up, SwiGLU and down for a list of routes, in one launch, straight from the quantized weights.
//
// Each block draws a ticket. The first tickets compute a band of some route's hidden values, and the later ones a
// band of its outputs, once its hidden values are all there. A block waits only on lower tickets, whose blocks are
// already running, so the launch can't deadlock however few blocks the GPU runs at once.
#pragma once

#include "cpu/kernel.h"
#include "cuda/formats.cuh"

namespace strata::cuda {

constexpr int kLanes = 16;  // threads per row: an expert's down rows have as few as 64 runs
constexpr int kBandRows = 16;
constexpr int kThreads = kLanes * kBandRows;

struct Matrix {
    ggml::Type type;
    int rows;
    int columns;
    size_t row_bytes;
    size_t offset;  // in a slot
};

struct Route {
    const uint8_t* slot;
    int token;
    int bands_done;  // of its hidden values; starts at 0
};

struct Launch {
    Matrix gate, up, down;
    cpu::Gating gating;
    const Codebooks* books;
    Route* routes;
    int route_count;
    int* next_ticket;     // starts at 0
    const float* inputs;  // by token
    float* hidden;        // by route
    float* outputs;       // by route, in the host's memory
};

constexpr int bands_of(int rows) { return (rows + kBandRows - 1) / kBandRows; }

inline bool has_kernel(ggml::Type type) {
#define STRATA_IS(name, ...) type == ggml::Type::name ||
    return STRATA_GPU_TYPES(STRATA_IS) false;
#undef STRATA_IS
}

// One lane's share of a row's dot product. Values that another block wrote are read past the L1 cache.
template <bool Fresh>
__device__ float partial_dot(const Launch& launch, const Matrix& matrix, const uint8_t* slot, int row, int lane,
                             const float* values) {
    if (row >= matrix.rows) return 0;
    const uint8_t* weights = slot + matrix.offset + row * matrix.row_bytes;
    const auto sum_with = [&](auto unpack) {
        float total = 0;
        for (int n = lane; n < matrix.columns / 8; n += kLanes) {
            const Run run = unpack(n);
            for (int c = 0; c < 8; ++c)
                total += run.weights[c] * (Fresh ? __ldcg(values + 8 * n + c) : values[8 * n + c]);
        }
        return total;
    };
    switch (matrix.type) {
#define STRATA_CASE(name, function, ...) \
    case ggml::Type::name:               \
        return sum_with([&](int n) { return function(weights, n, *launch.books); });
        STRATA_GPU_TYPES(STRATA_CASE)
#undef STRATA_CASE
        default:
            return 0;
    }
}

__device__ __forceinline__ float row_total(const float* partials, int row) {
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += partials[row * kLanes + lane];
    return total;
}

__device__ inline void compute_hidden(const Launch& launch, int number, int first_row) {
    __shared__ float gates[kThreads], ups[kThreads];
    Route& route = launch.routes[number];
    each_thread<kThreads>([&](int thread) {
        const float* input = launch.inputs + size_t(route.token) * launch.gate.columns;
        const int row = first_row + thread / kLanes;
        gates[thread] = partial_dot<false>(launch, launch.gate, route.slot, row, thread % kLanes, input);
        ups[thread] = partial_dot<false>(launch, launch.up, route.slot, row, thread % kLanes, input);
    });
    each_thread<kThreads>([&](int row) {
        if (row >= kBandRows || first_row + row >= launch.gate.rows) return;
        const cpu::Gating& gating = launch.gating;
        const float gate = fminf(row_total(gates, row), gating.limit);
        const float up = fmaxf(-gating.limit, fminf(row_total(ups, row), gating.limit)) + gating.shift;
        launch.hidden[size_t(number) * launch.gate.rows + first_row + row] =
            gate / (1 + expf(-gating.alpha * gate)) * up;
        __threadfence();
    });
    each_thread<kThreads>([&](int thread) {
        if (thread == 0) atomicAdd(&route.bands_done, 1);
    });
}

__device__ inline void compute_outputs(const Launch& launch, int number, int first_row, int hidden_bands) {
    __shared__ float partials[kThreads];
    Route& route = launch.routes[number];
    each_thread<kThreads>([&](int thread) {
        while (thread == 0 && atomicAdd(&route.bands_done, 0) < hidden_bands) {
        }
        __threadfence();
    });
    each_thread<kThreads>([&](int thread) {
        const float* hidden = launch.hidden + size_t(number) * launch.gate.rows;
        partials[thread] =
            partial_dot<true>(launch, launch.down, route.slot, first_row + thread / kLanes, thread % kLanes, hidden);
    });
    each_thread<kThreads>([&](int row) {
        if (row >= kBandRows || first_row + row >= launch.down.rows) return;
        launch.outputs[size_t(number) * launch.down.rows + first_row + row] = row_total(partials, row);
    });
}

static __global__ void __launch_bounds__(kThreads) experts_kernel(const Launch launch) {
    __shared__ int ticket;
    each_thread<kThreads>([&](int thread) {
        if (thread == 0) ticket = atomicAdd(launch.next_ticket, 1);
    });
    const int hidden_bands = (launch.gate.rows + kBandRows - 1) / kBandRows;
    const int output_bands = (launch.down.rows + kBandRows - 1) / kBandRows;
    const int later = ticket - launch.route_count * hidden_bands;
    if (later < 0) {
        compute_hidden(launch, ticket / hidden_bands, ticket % hidden_bands * kBandRows);
    } else {
        compute_outputs(launch, later / output_bands, later % output_bands * kBandRows, hidden_bands);
    }
}

inline void start_experts(const Launch& work, cudaStream_t stream) {
    launch<kThreads>(experts_kernel, work.route_count * (bands_of(work.gate.rows) + bands_of(work.down.rows)), stream,
                     work);
}

}  // namespace strata::cuda
