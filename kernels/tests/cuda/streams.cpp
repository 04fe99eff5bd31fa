// Streams, each on a thread of its own, with events, capture and replay.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "stub.h"

using namespace stub;

struct CUgraph_st {
    std::vector<Work> steps;
    bool is_spoilt = false;
};

struct CUgraphExec_st {
    std::shared_ptr<const std::vector<Work>> steps;
};

// Never freed, since an event may outlive it.
struct CUstream_st {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> waiting;
    uint64_t given = 0, done = 0;
    bool is_closed = false;
    std::unique_ptr<CUgraph_st> capture;

    void serve() {
        std::unique_lock lock(mutex);
        while (changed.wait(lock, [this] { return is_closed || !waiting.empty(); }), !waiting.empty()) {
            const std::function<void()> run = std::move(waiting.front());
            waiting.pop_front();
            lock.unlock();
            run();
            lock.lock();
            ++done;
            changed.notify_all();
        }
    }

    void await(uint64_t mark) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return done >= mark; });
    }

    uint64_t mark() {
        const std::lock_guard lock(mutex);
        return given;
    }

    // A call that can't be captured spoils the capture.
    bool refuses() {
        const std::lock_guard lock(mutex);
        if (capture) capture->is_spoilt = true;
        return bool(capture);
    }
};

struct CUevent_st {
    CUstream_st* stream = nullptr;
    uint64_t mark = 0;
};

namespace {

constexpr size_t kQueueDepth = 1024;  // a launch blocks beyond about this

std::mutex streams_mutex;
auto& streams = *new std::vector<CUstream_st*>;

CUstream_st* new_stream() {
    const std::lock_guard lock(streams_mutex);
    CUstream_st* stream = streams.emplace_back(new CUstream_st);
    std::thread([stream] { stream->serve(); }).detach();
    return stream;
}

std::vector<CUstream_st*> all_streams() {
    const std::lock_guard lock(streams_mutex);
    return streams;
}

CUstream_st& own(cudaStream_t stream) {
    if (!stream || stream == cudaStreamLegacy) die("the legacy stream is not modelled");
    if (stream != cudaStreamPerThread) return *stream;
    thread_local CUstream_st* const threads_own = new_stream();
    return *threads_own;
}

}  // namespace

cudaError_t stub::enqueue(cudaStream_t handle, Work work) {
    CUstream_st& stream = own(handle);
    std::unique_lock lock(stream.mutex);
    if (stream.is_closed) return fail(cudaErrorInvalidResourceHandle, __func__);
    if (stream.capture) {
        if (stream.capture->is_spoilt) return fail(cudaErrorStreamCaptureInvalidated, __func__);
        return stream.capture->steps.push_back(std::move(work)), cudaSuccess;
    }
    if (work.kind == Work::Kernel) count(Counter::launches);
    if (work.kind == Work::Copy) count(Counter::copies);
    if (work.kind == Work::Fill) count(Counter::memsets);
    if (!work.run) return cudaSuccess;
    stream.changed.wait(lock, [&] { return stream.waiting.size() < kQueueDepth; });
    stream.waiting.push_back(std::move(work.run));
    ++stream.given;
    stream.changed.notify_all();
    return cudaSuccess;
}

bool stub::is_capturing(cudaStream_t handle) {
    CUstream_st& stream = own(handle);
    const std::lock_guard lock(stream.mutex);
    return bool(stream.capture);
}

void stub::drain(cudaStream_t stream) { own(stream).await(own(stream).mark()); }

void stub::drain_all() {
    for (CUstream_st* stream : all_streams()) drain(stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return *stream = new_stream(), cudaSuccess; }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const std::lock_guard lock(stream->mutex);
    stream->is_closed = true;
    stream->changed.notify_all();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    count(Counter::synchronizations), trace("synchronize %p", static_cast<void*>(stream));
    if (own(stream).refuses()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
    return drain(stream), cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    count(Counter::queries);
    CUstream_st& stream = own(handle);
    if (stream.refuses()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
    const std::lock_guard lock(stream.mutex);
    return stream.done == stream.given ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaDeviceSynchronize() {
    count(Counter::synchronizations);
    for (CUstream_st* stream : all_streams()) {
        if (stream->refuses()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
    }
    return drain_all(), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    count(Counter::event_calls), trace("record event");
    if (is_capturing(stream)) die("a capture that forks is not modelled");
    return *event = {&own(stream), own(stream).mark()}, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    count(Counter::event_calls), trace("hold for event");
    if (!event->stream) return cudaSuccess;
    if (own(stream).refuses()) return fail(cudaErrorStreamCaptureIsolation, __func__);
    return enqueue(stream, {Work::Event, [then = *event] { then.stream->await(then.mark); }});
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    count(Counter::synchronizations), trace("synchronize event");
    if (event->stream) event->stream->await(event->mark);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    count(Counter::captures), trace("begin capture");
    if (mode != cudaStreamCaptureModeRelaxed) die("only relaxed capture is modelled");
    CUstream_st& stream = own(handle);
    const std::lock_guard lock(stream.mutex);
    if (stream.capture) return fail(cudaErrorIllegalState, __func__);
    return stream.capture = std::make_unique<CUgraph_st>(), cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    trace("end capture");
    CUstream_st& stream = own(handle);
    const std::lock_guard lock(stream.mutex);
    std::unique_ptr<CUgraph_st> captured = std::move(stream.capture);
    *graph = nullptr;
    if (!captured) return fail(cudaErrorIllegalState, __func__);
    if (captured->is_spoilt) return fail(cudaErrorStreamCaptureInvalidated, __func__);
    return *graph = captured.release(), cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
    count(Counter::instantiations), trace("instantiate");
    return *instance = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->steps)}, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(instance, graph, flags);
}

// It succeeds if the two have the same kinds of node in the same order.
cudaError_t cudaGraphExecUpdate(cudaGraphExec_t instance, cudaGraph_t graph, cudaGraphExecUpdateResultInfo*) {
    count(Counter::updates), trace("update");
    const auto kinds = [](const std::vector<Work>& steps) {
        std::vector<Work::Kind> found;
        for (const Work& step : steps) {
            if (step.kind != Work::Shadow) found.push_back(step.kind);
        }
        return found;
    };
    if (kinds(*instance->steps) != kinds(graph->steps)) return cudaErrorGraphExecUpdateFailure;
    return instance->steps = std::make_shared<std::vector<Work>>(graph->steps), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    if (own(stream).refuses()) return fail(cudaErrorStreamCaptureUnsupported, __func__);
    const auto steps = instance->steps;
    const long kernels =
        std::count_if(steps->begin(), steps->end(), [](auto& step) { return step.kind == Work::Kernel; });
    count(Counter::graph_launches), count(Counter::kernels_in_graphs, kernels), trace("graph of %ld", kernels);
    const auto replay = [steps] {
        for (const Work& step : *steps) {
            if (step.run) step.run();
        }
    };
    return enqueue(stream, {Work::Shadow, replay});
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) { return delete instance, cudaSuccess; }
