// The simulated machine, as the environment chooses it. The default is four H100s with a CUDA 13 driver.
#pragma once

#include <climits>
#include <cstdlib>
#include <cstring>

inline long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

// One device's value in a list with commas. The list's last value goes for the remaining devices.
inline long device_setting(const char* name, int ordinal, long otherwise) {
  const char* text = std::getenv(name);
  if (!text) return otherwise;
  for (int skipped = 0; skipped < ordinal; skipped++) {
    const char* comma = std::strchr(text, ',');
    if (!comma) break;
    text = comma + 1;
  }
  return std::atol(text);
}

// What may differ from one device to the next.
struct Card {
  int ordinal;
  int capability = device_setting("STANDIN_SM", ordinal, 90);
  int multiprocessors = device_setting("STANDIN_MULTIPROCESSORS", ordinal, 132);
  size_t memory_bytes = device_setting("STANDIN_FREE_MB", ordinal, 81000) << 20;
  bool may_fault = setting("STANDIN_FAULT_DEVICE", ordinal) == ordinal;
  long fault_after = may_fault ? setting("STANDIN_FAULT_AFTER", LONG_MAX) : LONG_MAX;

  explicit Card(int nth) : ordinal(nth) {}

  bool has_dependent_launch() const { return capability >= 90; }

  // The most that a block may opt in to.
  int shared_bytes_per_block() const {
    if (capability < 80) return 64 << 10;
    if (capability == 80 || capability == 87) return 163 << 10;
    return capability >= 90 && capability < 120 ? 227 << 10 : 99 << 10;
  }
};

// NCCL's version, and the ways in which it goes wrong. Each communicator counts its own collectives.
struct Nccl {
  int version = setting("STANDIN_NCCL", 22803);
  bool init_fails = setting("STANDIN_NCCL_INIT_ERROR", 0);
  bool init_hangs = setting("STANDIN_NCCL_INIT_HANGS", 0);
  // The last rank never arrives at the next collective.
  long stall_after = setting("STANDIN_NCCL_STALL_AFTER", LONG_MAX);
  // The same, and ncclCommGetAsyncError tells of it.
  long error_after = setting("STANDIN_NCCL_ERROR_AFTER", LONG_MAX);
  // The call that enqueues the next collective never returns.
  long blocks_after = setting("STANDIN_NCCL_BLOCKS_AFTER", LONG_MAX);
  // The calls for later collectives give an error.
  long refuses_after = setting("STANDIN_NCCL_REFUSES_AFTER", LONG_MAX);
  // Later collectives give the last rank wrong values.
  long spoils_after = setting("STANDIN_NCCL_SPOILS_AFTER", LONG_MAX);
};

// What all devices have in common.
struct Machine {
  int device_count = setting("STANDIN_DEVICES", 4);
  int driver_version = setting("STANDIN_DRIVER", 13000);
  int cublas_version = setting("STANDIN_CUBLAS", 120901);
  Nccl nccl;
  // With unified memory, this much of what is free holds the system's page cache, and cuMemGetInfo calls it used.
  bool is_integrated = setting("STANDIN_INTEGRATED", 0);
  size_t page_cache_bytes = setting("STANDIN_PAGE_CACHE_MB", 0) << 20;
  // What an executable graph takes of the device's memory, for each of its nodes.
  size_t graph_node_bytes = setting("STANDIN_GRAPH_NODE_KB", 0) << 10;
  int init_error = setting("STANDIN_INIT_ERROR", 0);
  // A read of written memory before griddepcontrol.wait gives zeros, in place of ending the process.
  bool reads_early = setting("STANDIN_EARLY_READS", 0);
  // Every wait for a device fails once it has run an overlapped launch.
  bool overlap_crashes = setting("STANDIN_OVERLAP_CRASHES", 0);
  // A replayed graph leaves out its last node but one.
  bool has_graph_fault = setting("STANDIN_GRAPH_FAULT", 0);
  // Sums are cut toward zero and approximate instructions are off, about as far as on hardware.
  bool rounds_coarsely = setting("STANDIN_COARSE", 0);
  bool executes = setting("STANDIN_EXECUTE", 1);
  bool traces = setting("STANDIN_TRACE", 0);
};

inline const Machine machine;
