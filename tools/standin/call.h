// The rules that every call with a context starts with.
#pragma once

#include "stream.h"

// A capture in the thread-local mode limits the calls of its own thread alone.
inline thread_local Stream* capturing_stream;

// Opens a call that needs a context, and keeps other host threads out until it returns or waits.
class Call {
 public:
  // A call that waits for the whole device spoils any thread's capture on that device.
  enum Capture { CAPTURABLE, NOT_IN_CAPTURE, WAITS_FOR_DEVICE };
  Call(const char* call_name, Capture capture_rule);

  // The stream behind a handle, which may be any device's. Null is the current device's default stream.
  Stream& any_stream(void* handle) const;
  // The same, for a call that gives work to the current device.
  Stream& stream(void* handle) const;
  // Requires that one of the call's arguments, such as "a graph", is the current device's.
  void require_own(const Device* owner, const char* argument) const;

 private:
  std::lock_guard<std::mutex> lock;
  const char* name;
  Capture rule;
};
