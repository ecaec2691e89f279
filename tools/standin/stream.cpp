#include "stream.h"

#include <algorithm>

#include "pinned.h"
#include "report.h"

namespace {

// The streams that have a backlog.
std::vector<Stream*>& busy_streams = lasting<std::vector<Stream*>>();

// The critical path that this thread has waited for. `Stream::awaited`, in contrast, is one for all threads: they may
// tell each other of a wait in ways that the stand-in cannot see.
thread_local long host_chain;

void count_computation(Stream& stream) {
  stream.clock.chain++;
  counts.longest_chain = std::max(counts.longest_chain, stream.clock.chain);
  if (!stream.has_computed) counts.streams++;
  if (!stream.device->has_computed) counts.devices++;
  stream.has_computed = true;
  stream.device->has_computed = true;
}

// Moves the stream's clock on to work that is about to run.
void start(Stream& stream, Work::Kind kind) {
  if (kind == Work::EVENT) return;
  for (const Position& copy : stream.peer_copies)
    require(stream.is_ordered_after(copy), "a stream's work is not ordered after a peer copy of its memory");
  stream.peer_copies.clear();
  stream.clock.done[&stream]++;
  if (kind == Work::KERNEL || kind == Work::GEMM) count_computation(stream);
}

// Runs a stream until it is stuck or idle, and tells whether anything ran.
bool run_backlog(Stream& stream) {
  running_stream = &stream;
  bool has_run = false;
  while (!stream.backlog.empty()) {
    const Pending& next = stream.backlog.front();
    stream.clock.chain = std::max(stream.clock.chain, next.host_chain);
    if (next.work.is_ready && !next.work.is_ready()) break;
    start(stream, next.work.kind);
    next.work.run();
    stream.backlog.pop_front();
    has_run = true;
  }
  running_stream = nullptr;
  return has_run;
}

}  // namespace

void Clock::join(const Clock& other) {
  for (const auto& [stream, count] : other.done) done[stream] = std::max(done[stream], count);
  chain = std::max(chain, other.chain);
}

bool Position::is_awaited_by_host() const { return stream->awaited >= nth; }

bool Stream::is_ordered_after(Position position) const {
  if (position.is_awaited_by_host()) return true;
  const auto known = clock.done.find(position.stream);
  return known != clock.done.end() && known->second >= position.nth;
}

Stream* create_stream(Device& device) {
  device.streams.push_back(new Stream(&device));
  return device.streams.back();
}

void submit(Stream& stream, Work work) {
  stream.last_work = work.kind;
  if (stream.capture) stream.capture->nodes.push_back([work](Stream& replaying) { enqueue(replaying, work); });
  else enqueue(stream, std::move(work));
}

void enqueue(Stream& stream, Work work) {
  if (work.kind != Work::EVENT) stream.given++;
  if (stream.backlog.empty()) busy_streams.push_back(&stream);
  stream.backlog.push_back({std::move(work), host_chain});
  run_backlogs();
}

void run_backlogs() {
  // One stream's work may end the wait of a stream that has had its turn.
  bool has_run;
  do {
    has_run = false;
    for (Stream* stream : busy_streams) has_run |= run_backlog(*stream);
  } while (has_run);
  const auto is_idle = [](const Stream* stream) { return stream->backlog.empty(); };
  busy_streams.erase(std::remove_if(busy_streams.begin(), busy_streams.end(), is_idle), busy_streams.end());
  progress.notify_all();
}

void note_host_wait(const Clock& clock) {
  for (const auto& [stream, count] : clock.done) stream->awaited = std::max(stream->awaited, count);
  host_chain = std::max(host_chain, clock.chain);
  finish_awaited_uploads();
}

void wait_for_stream(Stream& stream) {
  wait_until([&] { return !stream.is_stuck() || stream.device->has_failed(); });
  if (!stream.capture) stream.last_work = Work::MEMORY;
  note_host_wait(stream.clock);
}

void wait_for_device(const Device& device) {
  // A copy, since another thread may create a stream during a wait.
  const std::vector<Stream*> streams = device.streams;
  for (Stream* stream : streams) wait_for_stream(*stream);
}
