// The calls of libcuda for events, and those with which the host waits for a device.

#include <cuda.h>

#include <chrono>
#include <memory>

#include "call.h"
#include "report.h"

namespace {

// The place in a stream at which an event was recorded. A wait keeps it, even if the event is recorded again.
struct Mark {
  bool is_reached = false;
  Clock clock;
  // The host's time, which says nothing about a GPU.
  std::chrono::steady_clock::time_point time;
};

// What a CUevent points to. It is never freed, so that a use after its end can be told.
struct Event {
  Device* device;
  // Null once the event has been destroyed.
  std::shared_ptr<Mark> mark;
};

Event& event_of(const char* call, CUevent handle) {
  Event& event = *reinterpret_cast<Event*>(handle);
  require(event.mark != nullptr, call, "with an event that has been destroyed");
  return event;
}

CUresult status_of(const Device& device) { return device.has_failed() ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

// A caller that polls would otherwise keep the mutex from the threads that it waits for.
template <class Condition> bool holds_soon(Condition holds) {
  return progress.wait_for(device_mutex, std::chrono::microseconds(200), holds);
}

}  // namespace

CUresult cuCtxSynchronize() {
  Call call(__func__, Call::WAITS_FOR_DEVICE);
  wait_for_device(*current_device);
  return status_of(*current_device);
}

CUresult cuStreamSynchronize(CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.any_stream(handle);
  wait_for_stream(stream);
  return status_of(*stream.device);
}

CUresult cuStreamQuery(CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.any_stream(handle);
  if (!holds_soon([&] { return !stream.is_stuck() || stream.device->has_failed(); })) return CUDA_ERROR_NOT_READY;
  wait_for_stream(stream);
  return status_of(*stream.device);
}

CUresult cuEventCreate(CUevent* handle, unsigned) {
  Call call(__func__, Call::CAPTURABLE);
  // Until it is recorded, a wait for it ends at once.
  const auto mark = std::make_shared<Mark>();
  mark->is_reached = true;
  *handle = reinterpret_cast<CUevent>(new Event{current_device, mark});
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(stream_handle);
  Event& event = event_of(__func__, event_handle);
  call.require_own(event.device, "an event");
  event.mark = std::make_shared<Mark>();
  const auto reach = [mark = event.mark] {
    mark->is_reached = true;
    mark->clock = running_stream->clock;
    mark->time = std::chrono::steady_clock::now();
  };
  enqueue(stream, {Work::EVENT, reach});
  return CUDA_SUCCESS;
}

// The event may be any device's.
CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(stream_handle);
  const std::shared_ptr<Mark> mark = event_of(__func__, event_handle).mark;
  const auto join = [mark] { running_stream->clock.join(mark->clock); };
  const auto is_reached = [mark] { return mark->is_reached; };
  enqueue(stream, {Work::EVENT, join, is_reached});
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  // A copy, since another thread may record the event again during the wait.
  const Event event = event_of(__func__, handle);
  wait_until([&] { return event.mark->is_reached || event.device->has_failed(); });
  note_host_wait(event.mark->clock);
  return status_of(*event.device);
}

CUresult cuEventQuery(CUevent handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  const Event event = event_of(__func__, handle);
  if (!holds_soon([&] { return event.mark->is_reached || event.device->has_failed(); })) return CUDA_ERROR_NOT_READY;
  note_host_wait(event.mark->clock);
  return status_of(*event.device);
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start_handle, CUevent end_handle) {
  std::lock_guard lock(device_mutex);
  const Event& start = event_of(__func__, start_handle);
  const Event& end = event_of(__func__, end_handle);
  require(start.device == end.device, "cuEventElapsedTime between the events of two devices");
  if (!start.mark->is_reached || !end.mark->is_reached) return CUDA_ERROR_NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(end.mark->time - start.mark->time).count();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  std::lock_guard lock(device_mutex);
  event_of(__func__, handle).mark = nullptr;
  return CUDA_SUCCESS;
}
