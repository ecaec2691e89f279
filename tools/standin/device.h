// The devices, and the lock that host threads take turns with.
#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "lasting.h"
#include "machine.h"

struct Stream;

// One GPU with its primary context. A CUcontext points to it.
struct Device {
  Card card;
  int context_references = 0;
  // The captures that are under way on its streams, on all threads.
  int open_captures = 0;
  size_t allocated_bytes = 0, graph_bytes = 0;
  int pinned_blocks = 0;
  long launches = 0, overlapped_launches = 0;
  bool has_computed = false;
  // All that it has had. The first is its default stream.
  std::vector<Stream*> streams;

  explicit Device(int ordinal) : card(ordinal) {}

  size_t free_bytes() const { return card.memory_bytes - allocated_bytes - graph_bytes; }

  // A kernel's fault shows at the next wait, and at every one after it.
  bool has_failed() const {
    const bool overlap_has_crashed = machine.overlap_crashes && overlapped_launches > 0;
    return launches > card.fault_after || overlap_has_crashed;
  }
};

// The device whose context is current on this thread.
inline thread_local Device* current_device;

// Guards all state that threads share.
inline std::mutex& device_mutex = lasting<std::mutex>();
// Wakes the threads that wait for a stream or for another rank.
inline std::condition_variable_any& progress = lasting<std::condition_variable_any>();

// The caller holds the mutex, and other threads have it meanwhile.
template <class Condition> void wait_until(Condition holds) { progress.wait(device_mutex, holds); }

[[noreturn]] inline void wait_forever() {
  for (;;) progress.wait(device_mutex);
}
