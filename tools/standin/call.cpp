#include "call.h"

#include "report.h"

Call::Call(const char* call_name, Capture capture_rule) : lock(device_mutex), name(call_name), rule(capture_rule) {
  require(current_device && current_device->context_references > 0, name, "on a thread with no context");
  const bool is_capturing = current_device->open_captures > 0;
  if (rule == WAITS_FOR_DEVICE) require(!is_capturing, name, "while any thread is capturing a graph");
  if (rule != CAPTURABLE) require(!capturing_stream, name, "while a graph is being captured");
}

Stream& Call::any_stream(void* handle) const {
  Stream& found = handle ? *static_cast<Stream*>(handle) : *current_device->streams.front();
  require(!found.is_destroyed, name, "on a stream that has been destroyed");
  if (rule != CAPTURABLE) require(!found.capture, name, "on a stream that another thread is capturing");
  return found;
}

Stream& Call::stream(void* handle) const {
  Stream& found = any_stream(handle);
  require_own(found.device, "a stream");
  return found;
}

void Call::require_own(const Device* owner, const char* argument) const {
  if (owner == current_device) return;
  const std::string theirs = "device " + std::to_string(owner->card.ordinal);
  const std::string current = "device " + std::to_string(current_device->card.ordinal);
  broken(std::string(name) + " with " + argument + " of " + theirs + ", while " + current + " is current");
}
