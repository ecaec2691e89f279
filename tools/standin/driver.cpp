// The calls of libcuda that hipc makes. cuda.h gives them C linkage and their versioned names.

#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "grid.h"
#include "machine.h"
#include "memory.h"
#include "report.h"
#include "stream.h"

using Clock = std::chrono::steady_clock;

// There is one of each, so their handles only have to be addresses.
static char the_context, the_stream;
static size_t graph_bytes;

static size_t free_bytes() { return machine.memory_bytes - allocated_bytes() - graph_bytes; }

static void* on_host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

static void require_range(const char* call, CUdeviceptr address, size_t bytes) {
  if (!is_allocated(address, bytes)) broken(std::string(call) + " reaches outside an allocation");
}

// The device.

CUresult cuInit(unsigned) { return static_cast<CUresult>(machine.init_error); }

CUresult cuDriverGetVersion(int* version) {
  *version = machine.driver_version;
  return CUDA_SUCCESS;
}

// NVRTC asks for a private table, to share the driver's cache, and does without it.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

static const char* describe(CUresult error) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
    case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
    case CUDA_ERROR_NO_DEVICE: return "no CUDA-capable device is detected";
    case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: return "system has unsupported display driver / cuda driver combination";
    default: return "unknown error";
  }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = describe(error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice) {
  std::memset(uuid->bytes, 0x5a, sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

static int value_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return machine.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return machine.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return machine.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return machine.shared_bytes_per_block();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return machine.shared_bytes_per_block() + 1024;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return machine.is_integrated;
    default: broken("device attribute " + std::to_string(attribute) + ", which the stand-in does not model");
  }
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = value_of(attribute);
  return CUDA_SUCCESS;
}

// The context and the stream.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  std::lock_guard lock(device_mutex);
  if (context_references++ == 0) counts.contexts++;
  *context = reinterpret_cast<CUcontext>(&the_context);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  std::lock_guard lock(device_mutex);
  require(--context_references > 0 || allocated_bytes() == 0, "the context is released while memory is allocated");
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_is_current ? reinterpret_cast<CUcontext>(&the_context) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  context_is_current = context != nullptr;
  return CUDA_SUCCESS;
}

// A kernel's fault shows at the next wait, and at every one after it.
static CUresult synchronize(const char* name, Call::Capture rule) {
  Call call(name, rule);
  last_work = Work::OTHER;
  const bool has_crashed = counts.launches > machine.fault_after || (machine.overlap_crashes && counts.overlapped_launches);
  return has_crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return synchronize(__func__, Call::WAITS_FOR_DEVICE); }

CUresult cuStreamSynchronize(CUstream) { return synchronize(__func__, Call::NOT_IN_CAPTURE); }

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  Call call(__func__, Call::CAPTURABLE);
  *stream = reinterpret_cast<CUstream>(&the_stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) {
  Call call(__func__, Call::CAPTURABLE);
  return CUDA_SUCCESS;
}

// Memory.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Call call(__func__, Call::CAPTURABLE);
  *total = machine.memory_bytes;
  *free = free_bytes() - std::min(free_bytes(), machine.page_cache_bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  if (bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = allocate(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  release(address);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream) {
  Call call(__func__, Call::CAPTURABLE);
  require_range(__func__, to, bytes);
  submit([=] { std::memset(on_host(to), value, machine.executes ? bytes : 0); }, Work::OTHER);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require_range(__func__, to, bytes);
  submit([=] { std::memcpy(on_host(to), from, machine.executes ? bytes : 0); }, Work::OTHER);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require_range(__func__, from, bytes);
  submit([=] { std::memcpy(to, on_host(from), bytes); }, Work::OTHER);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  Call call(__func__, Call::CAPTURABLE);
  require_range(__func__, to, bytes);
  require_range(__func__, from, bytes);
  require(to >= from + bytes || from >= to + bytes, "a copy between ranges that overlap");
  submit([=] { std::memcpy(on_host(to), on_host(from), machine.executes ? bytes : 0); }, Work::OTHER);
  return CUDA_SUCCESS;
}

// Kernels. A module holds one, so both handles point to the same Kernel.

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  // Translating takes long, and other threads need not wait for it.
  const Translation translation = translate_kernel(cubin);
  Call call(__func__, Call::NOT_IN_CAPTURE);
  counts.modules++;
  *module = reinterpret_cast<CUmodule>(new Kernel(load_kernel(translation)));
  return CUDA_SUCCESS;
}

// The kernel stays, since a graph may still point to it.
CUresult cuModuleUnload(CUmodule) {
  Call call(__func__, Call::CAPTURABLE);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  Call call(__func__, Call::CAPTURABLE);
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  require(value <= machine.shared_bytes_per_block(), "a kernel asks for more shared memory than this GPU has");
  reinterpret_cast<Kernel*>(function)->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

static bool asks_to_overlap(const CUlaunchConfig& config) {
  for (const CUlaunchAttribute* attribute = config.attrs; attribute < config.attrs + config.numAttrs; attribute++)
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return attribute->value.programmaticStreamSerializationAllowed;
  return false;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  Call call(__func__, Call::CAPTURABLE);
  const Kernel* kernel = reinterpret_cast<Kernel*>(function);
  const u8* arguments = static_cast<u8*>(parameters[0]);
  const u32 x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ;
  Launch launch{kernel, {x, y, z}, config->blockDimX, config->sharedMemBytes, asks_to_overlap(*config),
                {arguments, arguments + kernel->parameter_bytes}};

  running_kernel = kernel->path;
  require(x > 0 && y > 0 && z > 0 && x <= INT_MAX && y <= 65535 && z <= 65535, "a grid that is empty or too large");
  require(config->blockDimY * config->blockDimZ == 1, "a block with y or z, which the stand-in does not model");
  require(launch.threads <= kernel->most_threads, "more threads than the kernel's launch bounds");
  require(launch.shared_bytes <= kernel->most_shared_bytes, "more shared memory than the kernel has opted in to");
  require(!launch.overlaps || machine.has_dependent_launch(), "a dependent launch before sm_90");
  require(!launch.overlaps || last_work != Work::GEMM, "a dependent launch directly after cublasGemmEx");
  require(!launch.overlaps || !capture || last_work == Work::KERNEL, "a dependent launch after a node that is no kernel");
  running_kernel.clear();

  if (machine.traces)
    std::fprintf(stderr, "standin: %s %s, grid %ux%ux%u, %u shared bytes%s\n", capture ? "capture" : "launch",
                 kernel->path.c_str(), x, y, z, launch.shared_bytes, launch.overlaps ? ", overlapped" : "");
  submit([launch]() mutable { execute(launch); }, Work::KERNEL);
  return CUDA_SUCCESS;
}

// Graphs.

static size_t bytes_of(const Graph& graph) { return graph.size() * machine.graph_node_bytes; }

CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode mode) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a mode of capture that the stand-in does not model");
  capture = new Graph;
  open_captures++;
  last_work = Work::OTHER;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream, CUgraph* graph) {
  Call call(__func__, Call::CAPTURABLE);
  require(capture, "a capture ends that never began");
  *graph = reinterpret_cast<CUgraph>(capture);
  capture = nullptr;
  open_captures--;
  last_work = Work::OTHER;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  Call call(__func__, Call::CAPTURABLE);
  const Graph& nodes = *reinterpret_cast<Graph*>(graph);
  if (bytes_of(nodes) > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  graph_bytes += bytes_of(nodes);
  counts.graphs++;
  *executable = reinterpret_cast<CUgraphExec>(new Graph(nodes));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  counts.replays++;
  last_work = Work::OTHER;
  const Graph& nodes = *reinterpret_cast<Graph*>(executable);
  for (size_t nth = 0; nth < nodes.size(); nth++) {
    const bool is_lost = machine.has_graph_fault && nth + 2 == nodes.size();
    if (!is_lost) nodes[nth]();
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete reinterpret_cast<Graph*>(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  std::lock_guard lock(device_mutex);
  const Graph* nodes = reinterpret_cast<Graph*>(executable);
  graph_bytes -= bytes_of(*nodes);
  delete nodes;
  return CUDA_SUCCESS;
}

// Events. They read the host's clock, so their times say nothing about a GPU.

static Clock::time_point& time_of(CUevent event) { return *reinterpret_cast<Clock::time_point*>(event); }

CUresult cuEventCreate(CUevent* event, unsigned) {
  Call call(__func__, Call::CAPTURABLE);
  *event = reinterpret_cast<CUevent>(new Clock::time_point);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream) {
  Call call(__func__, Call::CAPTURABLE);
  time_of(event) = Clock::now();
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete &time_of(event);
  return CUDA_SUCCESS;
}
