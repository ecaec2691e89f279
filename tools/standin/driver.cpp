// The calls of libcuda for devices, contexts and streams. cuda.h gives them C linkage and their versioned names.

#include <cuda.h>

#include <cstdio>
#include <cstring>

#include "call.h"
#include "report.h"

static std::vector<Device*>& make_devices() {
  auto& devices = lasting<std::vector<Device*>>();
  for (int ordinal = 0; ordinal < machine.device_count; ordinal++) {
    devices.push_back(new Device(ordinal));
    create_stream(*devices.back());
  }
  return devices;
}

static bool exists(int ordinal) { return ordinal >= 0 && ordinal < machine.device_count; }

// A CUdevice is the device's ordinal.
static Device& device_of(CUdevice ordinal) {
  static const std::vector<Device*>& devices = make_devices();
  require(exists(ordinal), "a device that cuDeviceGet did not give");
  return *devices[ordinal];
}

// The driver.

CUresult cuInit(unsigned) {
  if (machine.init_error) return static_cast<CUresult>(machine.init_error);
  return machine.device_count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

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
    case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
    case CUDA_ERROR_NOT_READY: return "device not ready";
    case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: return "system has unsupported display driver / cuda driver combination";
    default: return "unknown error";
  }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = describe(error);
  return CUDA_SUCCESS;
}

// Devices.

CUresult cuDeviceGetCount(int* count) {
  *count = machine.device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!exists(ordinal)) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  std::memset(uuid->bytes, 0x5a + device_of(device).card.ordinal, sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

static int value_of(const Card& card, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card.shared_bytes_per_block();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card.shared_bytes_per_block() + 1024;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return machine.is_integrated;
    default: broken("device attribute " + std::to_string(attribute) + ", which the stand-in does not model");
  }
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = value_of(device_of(device).card, attribute);
  return CUDA_SUCCESS;
}

// Contexts.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  std::lock_guard lock(device_mutex);
  Device& device = device_of(ordinal);
  if (device.context_references++ == 0) counts.contexts++;
  *context = reinterpret_cast<CUcontext>(&device);
  return CUDA_SUCCESS;
}

// The last release waits for the device.
CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  std::lock_guard lock(device_mutex);
  Device& device = device_of(ordinal);
  require(device.context_references > 0, "a context is released more often than it is retained");
  if (device.context_references == 1) wait_for_device(device);
  if (--device.context_references > 0) return CUDA_SUCCESS;
  require(device.allocated_bytes == 0, "the context is released while memory is allocated");
  require(device.pinned_blocks == 0, "the context is released while pinned memory is allocated");
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(current_device);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_device = reinterpret_cast<Device*>(context);
  return CUDA_SUCCESS;
}

// Streams. None waits for the default stream, whatever its flags.

CUresult cuStreamCreate(CUstream* handle, unsigned) {
  Call call(__func__, Call::CAPTURABLE);
  *handle = reinterpret_cast<CUstream>(create_stream(*current_device));
  return CUDA_SUCCESS;
}

// Its backlog still runs.
CUresult cuStreamDestroy(CUstream handle) {
  Call call(__func__, Call::CAPTURABLE);
  require(handle, "cuStreamDestroy of the default stream");
  call.any_stream(handle).is_destroyed = true;
  return CUDA_SUCCESS;
}
