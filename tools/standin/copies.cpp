// The calls of libcuda that allocate, set and copy memory.

#include <cuda.h>

#include <algorithm>
#include <cstring>

#include "call.h"
#include "memory.h"
#include "pinned.h"
#include "report.h"

namespace {

// The driver stages an upload from pageable memory up to this size. For a larger one it first waits for the stream.
constexpr size_t MOST_STAGED_BYTES = 64 << 10;

void* on_host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// One side of a copy in device memory: rows that start `pitch` bytes apart.
struct Rows {
  const Device* device;
  CUdeviceptr start;
  size_t width, height, pitch;

  bool is_empty() const { return width == 0 || height == 0; }
  CUdeviceptr row(size_t nth) const { return start + nth * pitch; }
  CUdeviceptr end() const { return is_empty() ? start : row(height - 1) + width; }
  void check(const char* call) const { require_range(call, device, start, end() - start); }

  bool overlaps(const Rows& other) const {
    // Both go up in memory, so the row that lies lower can meet no later row of the other.
    size_t mine = 0, theirs = 0;
    while (mine < height && theirs < other.height) {
      if (row(mine) + width <= other.row(theirs)) mine++;
      else if (other.row(theirs) + other.width <= row(mine)) theirs++;
      else return true;
    }
    return false;
  }
};

Rows one_row(const Device* device, CUdeviceptr start, size_t bytes) { return {device, start, bytes, 1, bytes}; }

// A copy from device memory to device memory.
struct DeviceCopy {
  const char* call;
  Rows to, from;

  void check() const {
    to.check(call);
    from.check(call);
    require(!to.overlaps(from), "a copy between ranges that overlap");
  }

  void run() const {
    // Memory may have been freed since the call.
    check();
    if (to.is_empty()) return;
    note_copy_to(to.start);
    if (!machine.executes) return;
    for (size_t nth = 0; nth < to.height; nth++) std::memcpy(on_host(to.row(nth)), on_host(from.row(nth)), to.width);
  }
};

void submit_copy(Stream& stream, const DeviceCopy& copy) {
  copy.check();
  submit(stream, {Work::MEMORY, [copy] { copy.run(); }});
}

// Another stream that uses the allocation must be idle during the running peer copy, by the order of events and waits.
void order_peer_copy(CUdeviceptr address) {
  Stream& owner = last_writer(address);
  if (&owner == running_stream) return;
  const Position latest{&owner, owner.clock.done[&owner]};
  const bool is_ordered = running_stream->is_ordered_after(latest);
  require(is_ordered, "a peer copy is not ordered after the stream that wrote its memory");
  owner.peer_copies.push_back({running_stream, running_stream->clock.done[running_stream]});
}

void run_peer_copy(const DeviceCopy& copy) {
  copy.check();
  counts.peer_copies++;
  if (copy.to.is_empty()) return;
  order_peer_copy(copy.from.start);
  order_peer_copy(copy.to.start);
  copy.run();
}

void run_upload(const Rows& to, const void* from) {
  to.check("cuMemcpyHtoDAsync");
  if (to.is_empty()) return;
  note_copy_to(to.start);
  if (machine.executes) std::memcpy(on_host(to.start), from, to.width);
}

void run_download(void* to, const Rows& from) {
  from.check("cuMemcpyDtoHAsync");
  if (from.is_empty()) return;
  std::memcpy(to, on_host(from.start), from.width);
}

void run_memset(const Rows& to, u8 value) {
  to.check("cuMemsetD8Async");
  if (to.is_empty()) return;
  note_copy_to(to.start);
  if (machine.executes) std::memset(on_host(to.start), value, to.width);
}

}  // namespace

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Call call(__func__, Call::CAPTURABLE);
  const size_t free_bytes = current_device->free_bytes();
  *total = current_device->card.memory_bytes;
  *free = free_bytes - std::min(free_bytes, machine.page_cache_bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  if (bytes > current_device->free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = allocate(call.stream(nullptr), bytes, Allocator::PLAIN);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  Call call(__func__, Call::WAITS_FOR_DEVICE);
  wait_for_device(*current_device);
  release(current_device, address);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(handle);
  if (bytes > stream.device->free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = allocate(stream, bytes, Allocator::POOL);
  return CUDA_SUCCESS;
}

// The stream names the device, whichever context is current.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  enqueue(call.any_stream(handle), {Work::MEMORY, [address] { release(running_stream->device, address); }});
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require(bytes > 0, "cuMemHostAlloc of no bytes, which the stand-in does not model");
  *address = allocate_pinned(*current_device, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  release_pinned(address);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
  Call call(__func__, Call::CAPTURABLE);
  Stream& stream = call.stream(handle);
  const Rows target = one_row(stream.device, to, bytes);
  target.check(__func__);
  submit(stream, {Work::MEMORY, [=] { run_memset(target, value); }});
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(handle);
  const Rows target = one_row(stream.device, to, bytes);
  target.check(__func__);
  if (is_pinned(from, bytes)) begin_upload(from, bytes, {&stream, stream.given + 1});
  else if (bytes > MOST_STAGED_BYTES) wait_for_stream(stream);

  if (!stream.is_stuck()) {
    submit(stream, {Work::MEMORY, [=] { run_upload(target, from); }});
    return CUDA_SUCCESS;
  }
  const u8* first = static_cast<const u8*>(from);
  const std::vector<u8> staged(first, first + bytes);
  submit(stream, {Work::MEMORY, [=] { run_upload(target, staged.data()); }});
  return CUDA_SUCCESS;
}

// A copy to pageable memory has ended when the call returns.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(handle);
  const Rows source = one_row(stream.device, from, bytes);
  source.check(__func__);
  if (is_pinned(to, bytes)) {
    const auto download = [=] {
      require(is_pinned(to, bytes), "pinned memory is freed before a copy to it has run");
      run_download(to, source);
    };
    submit(stream, {Work::MEMORY, download});
    return CUDA_SUCCESS;
  }
  wait_for_stream(stream);
  if (stream.is_stuck()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  submit(stream, {Work::MEMORY, [=] { run_download(to, source); }});
  note_host_wait(stream.clock);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Call call(__func__, Call::CAPTURABLE);
  Stream& stream = call.stream(handle);
  submit_copy(stream, {__func__, one_row(stream.device, to, bytes), one_row(stream.device, from, bytes)});
  return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream handle) {
  Call call(__func__, Call::CAPTURABLE);
  Stream& stream = call.stream(handle);
  const bool is_on_device = copy->srcMemoryType == CU_MEMORYTYPE_DEVICE && copy->dstMemoryType == CU_MEMORYTYPE_DEVICE;
  require(is_on_device, "cuMemcpy2DAsync with other than device memory, which the stand-in does not model");
  const size_t width = copy->WidthInBytes;
  const bool rows_fit = copy->srcXInBytes + width <= copy->srcPitch && copy->dstXInBytes + width <= copy->dstPitch;
  require(rows_fit, "cuMemcpy2DAsync with rows that are wider than their pitch");

  const CUdeviceptr to = copy->dstDevice + copy->dstY * copy->dstPitch + copy->dstXInBytes;
  const CUdeviceptr from = copy->srcDevice + copy->srcY * copy->srcPitch + copy->srcXInBytes;
  const Rows target{stream.device, to, width, copy->Height, copy->dstPitch};
  const Rows source{stream.device, from, width, copy->Height, copy->srcPitch};
  submit_copy(stream, {__func__, target, source});
  return CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes,
                           CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(handle);
  const Rows target = one_row(reinterpret_cast<Device*>(to_context), to, bytes);
  const Rows source = one_row(reinterpret_cast<Device*>(from_context), from, bytes);
  require(stream.device == target.device || stream.device == source.device, "a peer copy on a third device's stream");
  const DeviceCopy copy{__func__, target, source};
  copy.check();
  submit(stream, {Work::MEMORY, [copy] { run_peer_copy(copy); }});
  return CUDA_SUCCESS;
}
