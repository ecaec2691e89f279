#include "collective.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>

#include "memory.h"
#include "report.h"

// One rank's part in a meeting.
struct Part {
  Collective collective;
  // The host thread that enqueued it.
  long thread;
  // Whether the rank's stream has come to it.
  bool has_arrived = false;

  // Such a rank's stream goes on without the others, which then wait in vain.
  bool has_left() const {
    const Communicator& communicator = *collective.communicator;
    return communicator.state == Communicator::ABORTED || communicator.device->has_failed();
  }
};

// One collective, as all ranks make it together.
struct Meeting {
  // By rank. One that has not enqueued it yet has none.
  std::vector<std::optional<Part>> parts;
  // All that the streams had done when they arrived.
  Clock clock;
  bool is_done = false;

  bool is_enqueued_by_all() const {
    return std::all_of(parts.begin(), parts.end(), [](const auto& part) { return part.has_value(); });
  }

  bool has_everyone() const {
    const auto is_present = [](const auto& part) { return part && part->has_arrived && !part->has_left(); };
    return std::all_of(parts.begin(), parts.end(), is_present);
  }
};

namespace {

u64 address_of(const f32* data) { return reinterpret_cast<u64>(data); }

// The system's own ids are used again once a thread has ended.
long this_thread() {
  static long threads;
  thread_local const long number = ++threads;
  return number;
}

std::string describe(const Collective& collective) {
  const std::string rank = std::to_string(collective.communicator->rank);
  const std::string count = std::to_string(collective.count);
  return "rank " + rank + " makes " + collective.name() + " of " + count + " elements";
}

void require_agreement(const Part& earlier, const Part& later) {
  const Collective& first = earlier.collective;
  const Collective& second = later.collective;
  if (first.operation != second.operation || first.count != second.count)
    broken("the ranks disagree on a collective: " + describe(first) + ", and " + describe(second));
  require(first.is_captured == second.is_captured, "a collective that some ranks have captured and others have not");
  // The real call may wait for the other rank's, which the same thread would never make.
  require(earlier.thread != later.thread, "one thread enqueues a collective for two ranks, outside a group call");
}

// As in a ring, the message is cut into a chunk for each rank, and each chunk's sum starts at another rank.
std::vector<f32> reduce(const Meeting& meeting) {
  const u64 ranks = meeting.parts.size();
  const u64 count = meeting.parts.front()->collective.count;
  const u64 chunk = (count + ranks - 1) / ranks;
  std::vector<f32> sums(count);
  for (u64 i = 0; i < count; i++) {
    const u64 first_rank = i / chunk + 1;
    const auto term = [&](u64 step) { return meeting.parts[(first_rank + step) % ranks]->collective.send[i]; };
    sums[i] = term(0);
    for (u64 step = 1; step < ranks; step++) sums[i] += term(step);
  }
  return sums;
}

std::vector<f32> gather(const Meeting& meeting) {
  std::vector<f32> all;
  for (const auto& part : meeting.parts) {
    const Collective& collective = part->collective;
    all.insert(all.end(), collective.send, collective.send + collective.count);
  }
  return all;
}

// Gives every rank its result.
void exchange(Meeting& meeting, long number) {
  const Collective& first = meeting.parts.front()->collective;
  meeting.is_done = true;
  counts.collectives++;
  counts.replayed_collectives += first.is_captured;
  // Memory may have been freed since the call.
  for (const auto& part : meeting.parts) part->collective.check_buffers();
  if (!machine.executes) return;
  const std::vector<f32> result = first.operation == Collective::ALL_REDUCE ? reduce(meeting) : gather(meeting);
  for (const auto& part : meeting.parts) std::copy(result.begin(), result.end(), part->collective.receive);
  if (number > machine.nccl.spoils_after)
    std::transform(result.begin(), result.end(), meeting.parts.back()->collective.receive, std::negate<f32>());
}

// The running stream has come to a rank's collective with this number. Tells whether it may go on.
bool arrive(Meeting& meeting, int rank, long number) {
  Part& part = *meeting.parts[rank];
  if (meeting.is_done || part.has_left()) return true;
  const Communicator& communicator = *part.collective.communicator;
  if (rank == communicator.ranks() - 1) {
    if (number > machine.nccl.error_after) communicator.clique->has_remote_error = true;
    if (number > machine.nccl.error_after || number > machine.nccl.stall_after) return false;
  }
  part.has_arrived = true;
  meeting.clock.join(running_stream->clock);
  if (meeting.has_everyone()) exchange(meeting, number);
  return meeting.is_done;
}

// The running stream goes on from a rank's collective. If that did not run, its result is NaN.
void depart(const Meeting& meeting, int rank) {
  const Collective& collective = meeting.parts[rank]->collective;
  collective.communicator->ended++;
  collective.check_buffers();
  if (collective.count > 0) note_device_write(address_of(collective.receive));
  if (meeting.is_done) {
    running_stream->clock.join(meeting.clock);
  } else if (machine.executes) {
    std::fill_n(collective.receive, collective.received_count(), std::numeric_limits<f32>::quiet_NaN());
  }
}

// Matches a rank's collective with those that the others have enqueued under the same number.
std::shared_ptr<Meeting> match(const Collective& collective, long number) {
  const Communicator& communicator = *collective.communicator;
  auto& meetings = communicator.clique->meetings;
  if (!meetings.count(number)) meetings[number] = std::make_shared<Meeting>();
  const std::shared_ptr<Meeting> meeting = meetings[number];
  meeting->parts.resize(communicator.ranks());

  const Part part{collective, this_thread()};
  for (const auto& other : meeting->parts)
    if (other) require_agreement(*other, part);
  meeting->parts[communicator.rank] = part;
  if (meeting->is_enqueued_by_all()) meetings.erase(number);
  return meeting;
}

void enqueue_collective(Stream& stream, const Collective& collective) {
  Communicator& communicator = *collective.communicator;
  // A direct call has been checked already.
  communicator.require_live("a replay of a collective");
  if (communicator.enqueued >= machine.nccl.blocks_after) wait_forever();
  const long number = ++communicator.enqueued;
  const int rank = communicator.rank;
  const std::shared_ptr<Meeting> meeting = match(collective, number);
  const auto run = [=] { depart(*meeting, rank); };
  const auto is_ready = [=] { return arrive(*meeting, rank, number); };
  enqueue(stream, {Work::COLLECTIVE, run, is_ready});
}

}  // namespace

void Communicator::require_live(const char* call) const {
  require(state != ABORTED, call, "on a communicator that has been aborted");
  require(state != DESTROYED, call, "on a communicator that has been destroyed");
}

void Collective::check_buffers() const {
  require_range(name(), communicator->device, address_of(send), count * sizeof(f32));
  require_range(name(), communicator->device, address_of(receive), received_count() * sizeof(f32));
  const bool has_pool_memory = count > 0 && (is_from_a_pool(address_of(send)) || is_from_a_pool(address_of(receive)));
  require(!has_pool_memory, name(), "with a pool's memory, which another device cannot reach");
  const bool is_aligned = address_of(send) % sizeof(f32) == 0 && address_of(receive) % sizeof(f32) == 0;
  require(is_aligned, name(), "with a misaligned buffer");
  const f32* in_place = operation == ALL_REDUCE ? receive : receive + communicator->rank * count;
  const bool are_apart = send + count <= receive || receive + received_count() <= send;
  require(send == in_place || are_apart, name(), "with buffers that overlap, and not as its in-place form has them");
}

void submit_collective(Stream& stream, const Collective& collective) {
  stream.last_work = Work::COLLECTIVE;
  if (!stream.capture) {
    enqueue_collective(stream, collective);
    return;
  }
  const std::shared_ptr<char> token = collective.communicator->graph_token;
  const Node node = [collective, token](Stream& replaying) { enqueue_collective(replaying, collective); };
  stream.capture->nodes.push_back(node);
}
