// The one context, and a stream for each host thread. Work runs as soon as it is submitted, unless it is captured.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

using Graph = std::vector<std::function<void()>>;

// The kinds of work that the rules for a dependent launch tell apart.
enum class Work { KERNEL, GEMM, OTHER };

inline int context_references;
inline thread_local bool context_is_current;
// A capture in the thread-local mode limits the calls of its own thread alone.
inline thread_local Graph* capture;
// The captures that are under way, on all threads.
inline int open_captures;
// What the stream or its capture was last given.
inline thread_local Work last_work = Work::OTHER;
// Guards all state that threads share.
inline std::mutex device_mutex;

// Opens a call that needs the context, and keeps other host threads out until it returns.
class Call {
 public:
  // A call that waits for the whole device spoils the capture of any thread.
  enum Capture { CAPTURABLE, NOT_IN_CAPTURE, WAITS_FOR_DEVICE };
  Call(const char* name, Capture rule);

 private:
  std::lock_guard<std::mutex> lock;
};

void submit(std::function<void()> work, Work kind);
