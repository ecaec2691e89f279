#include "stream.h"

#include "report.h"

Call::Call(const char* name, Capture rule) : lock(device_mutex) {
  if (!context_is_current || context_references == 0) broken(std::string(name) + " on a thread with no context");
  if (capture && rule == NOT_IN_CAPTURE) broken(std::string(name) + " while a graph is being captured");
  if (open_captures && rule == WAITS_FOR_DEVICE) broken(std::string(name) + " while any thread is capturing a graph");
}

void submit(std::function<void()> work, Work kind) {
  last_work = kind;
  if (capture) capture->push_back(std::move(work));
  else work();
}
