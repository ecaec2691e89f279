// The calls of libcuda that load and launch kernels. A module holds one, so both handles point to the same Kernel.

#include <cuda.h>

#include <cstdio>

#include "call.h"
#include "grid.h"
#include "report.h"

static void require_compiled_for(const Card& card, const void* cubin) {
  const int compiled = capability_of(cubin);
  if (compiled == card.capability) return;
  broken("a cubin for sm_" + std::to_string(compiled) + " on a device that is sm_" + std::to_string(card.capability));
}

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  // Translating takes long, and other threads need not wait for it.
  const Translation translation = translate_kernel(cubin);
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require_compiled_for(current_device->card, cubin);
  counts.modules++;
  *module = reinterpret_cast<CUmodule>(new Kernel(load_kernel(translation, *current_device)));
  return CUDA_SUCCESS;
}

// The kernel stays, since a graph may still point to it.
CUresult cuModuleUnload(CUmodule module) {
  Call call(__func__, Call::CAPTURABLE);
  call.require_own(reinterpret_cast<Kernel*>(module)->device, "a module");
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  Call call(__func__, Call::CAPTURABLE);
  call.require_own(reinterpret_cast<Kernel*>(module)->device, "a module");
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  const int most_bytes = kernel.device->card.shared_bytes_per_block();
  require(value <= most_bytes, "a kernel asks for more shared memory than this GPU has");
  kernel.most_shared_bytes = value;
  return CUDA_SUCCESS;
}

static bool asks_to_overlap(const CUlaunchConfig& config) {
  for (const CUlaunchAttribute* attribute = config.attrs; attribute < config.attrs + config.numAttrs; attribute++)
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return attribute->value.programmaticStreamSerializationAllowed;
  return false;
}

static void check_dependent_launch(const Stream& stream) {
  require(stream.device->card.has_dependent_launch(), "a dependent launch before sm_90");
  require(stream.last_work != Work::GEMM, "a dependent launch directly after cublasGemmEx");
  require(stream.last_work != Work::COLLECTIVE, "a dependent launch directly after a collective");
  require(!stream.capture || stream.last_work == Work::KERNEL, "a dependent launch after a node that is no kernel");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  Call call(__func__, Call::CAPTURABLE);
  const Kernel* kernel = reinterpret_cast<Kernel*>(function);
  const u8* arguments = static_cast<u8*>(parameters[0]);
  const u32 x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ;
  Launch launch{kernel, {x, y, z}, config->blockDimX, config->sharedMemBytes, asks_to_overlap(*config),
                {arguments, arguments + kernel->parameter_bytes}};

  running_kernel = kernel->path;
  Stream& stream = call.stream(config->hStream);
  call.require_own(kernel->device, "a function");
  require(x > 0 && y > 0 && z > 0 && x <= INT_MAX && y <= 65535 && z <= 65535, "a grid that is empty or too large");
  require(config->blockDimY * config->blockDimZ == 1, "a block with y or z, which the stand-in does not model");
  require(launch.threads <= kernel->most_threads, "more threads than the kernel's launch bounds");
  require(launch.shared_bytes <= kernel->most_shared_bytes, "more shared memory than the kernel has opted in to");
  if (launch.overlaps) check_dependent_launch(stream);
  running_kernel.clear();

  if (machine.traces)
    std::fprintf(stderr, "standin: %s %s, grid %ux%ux%u, %u shared bytes%s\n", stream.capture ? "capture" : "launch",
                 kernel->path.c_str(), x, y, z, launch.shared_bytes, launch.overlaps ? ", overlapped" : "");
  submit(stream, {Work::KERNEL, [launch]() mutable { execute(launch); }});
  return CUDA_SUCCESS;
}
