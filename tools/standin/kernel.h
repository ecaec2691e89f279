// A loaded kernel: the PTX that was kept beside its cubin, translated to C and compiled for the host.
#pragma once

#include <string>

#include "device.h"
#include "runtime.h"

// What a CUmodule and its CUfunction point to.
struct Kernel {
  std::string path;
  Device* device;
  void (*run)(Thread*) = nullptr;
  u32 parameter_bytes = 0, most_threads = 1024;
  // More than this takes cuFuncSetAttribute.
  u32 most_shared_bytes = 48 << 10;
};

// The files of a cubin: those that were kept, without their extension, and the library made from its PTX.
struct Translation {
  std::string kept, library;
};

// The compute capability that a cubin was compiled for: 90 is sm_90.
int capability_of(const void* cubin);
Translation translate_kernel(const void* cubin);
Kernel load_kernel(const Translation& translation, Device& device);
