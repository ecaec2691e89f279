// Streams, and the order between them. Work runs as soon as it is submitted, unless it is captured or must wait for
// another stream. Then it stays in a backlog, and runs inside whichever call ends that wait.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "device.h"

// What is known to have happened by some moment: a vector clock, and the critical path that leads to it.
struct Clock {
  // How much of each stream's work is done.
  std::map<Stream*, long> done;
  // In kernel launches and gemms.
  long chain = 0;

  void join(const Clock& other);
};

// One piece of a stream's work, counted from 1.
struct Position {
  Stream* stream;
  long nth;

  bool is_awaited_by_host() const;
};

// One thing for a stream to do.
struct Work {
  // Recording an event or waiting for one touches no memory, so it has no Position.
  enum Kind { KERNEL, GEMM, COLLECTIVE, MEMORY, EVENT };
  Kind kind;
  std::function<void()> run;
  // Asked once the stream has come to this work, and again until it holds. Without it, the work never waits.
  std::function<bool()> is_ready = nullptr;
};

// Work that has been submitted, with the critical path that the submitting thread had waited for.
struct Pending {
  Work work;
  long host_chain;
};

// What a graph holds of one call. It gives that call's work to the stream on which the graph is launched.
using Node = std::function<void(Stream&)>;

// What a CUgraph or a CUgraphExec points to.
struct Graph {
  Device* device;
  std::vector<Node> nodes;
};

// What a CUstream points to. It is never freed, since clocks name it.
struct Stream {
  Device* device;
  bool is_destroyed = false;
  bool has_computed = false;
  Graph* capture = nullptr;
  // What the stream or its capture was last given, for the rules of a dependent launch.
  Work::Kind last_work = Work::MEMORY;
  std::deque<Pending> backlog;
  Clock clock;
  // How much work it has been given, and how much of that some host thread has waited for.
  long given = 0, awaited = 0;
  // Other streams' peer copies of its memory, which its next work must be ordered after.
  std::vector<Position> peer_copies;

  explicit Stream(Device* owner) : device(owner) {}

  bool is_stuck() const { return !backlog.empty(); }
  bool is_ordered_after(Position position) const;
};

// The stream whose work is running, or is being asked whether it is ready.
inline Stream* running_stream;

Stream* create_stream(Device& device);

// Gives work to a stream, or to its capture.
void submit(Stream& stream, Work work);
// Gives work to the stream itself, and leaves `last_work` alone.
void enqueue(Stream& stream, Work work);
// Runs all work that no longer has to wait.
void run_backlogs();

// Orders all that the host submits from now on after this moment.
void note_host_wait(const Clock& clock);
// These block while a stream is stuck, unless its device has failed.
void wait_for_stream(Stream& stream);
void wait_for_device(const Device& device);
