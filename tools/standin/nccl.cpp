// The calls of libnccl that hipc makes. They are in the driver's library, to share its memory and its streams.

#include <algorithm>
#include <set>

#include "call.h"
#include "collective.h"
#include "report.h"

// An ncclUniqueId: 128 bytes, which mean nothing to the caller.
struct UniqueId {
  u64 number;
  u8 unused[120];
};

namespace {

// From nccl.h, whose package is too large to ask for.
constexpr int SUCCESS = 0, SYSTEM_ERROR = 2, INTERNAL_ERROR = 3, INVALID_USAGE = 5, REMOTE_ERROR = 6;
constexpr int FLOAT32 = 7, SUM = 0;

// By the number in their unique id.
std::map<u64, Clique>& cliques = lasting<std::map<u64, Clique>>();

bool is_complete(const Clique& clique) {
  return std::count(clique.members.begin(), clique.members.end(), nullptr) == 0;
}

bool shares_a_device(const Clique& clique) {
  std::set<const Device*> devices;
  for (const Communicator* member : clique.members) devices.insert(member->device);
  return devices.size() < clique.members.size();
}

Communicator& live(const char* call, Communicator* communicator) {
  require(communicator, call, "on a null communicator");
  communicator->require_live(call);
  return *communicator;
}

int call_collective(Collective collective, int type, void* stream_handle) {
  const char* name = collective.name();
  Call call(name, Call::CAPTURABLE);
  call.require_own(live(name, collective.communicator).device, "a communicator");
  Stream& stream = call.stream(stream_handle);
  require(type == FLOAT32, name, "with a type other than f32, which the stand-in does not model");
  collective.is_captured = stream.capture != nullptr;
  collective.check_buffers();
  if (collective.communicator->enqueued >= machine.nccl.refuses_after) return SYSTEM_ERROR;
  submit_collective(stream, collective);
  return SUCCESS;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  if (machine.nccl.version == 0) return INTERNAL_ERROR;
  *version = machine.nccl.version;
  return SUCCESS;
}

const char* ncclGetErrorString(int result) {
  switch (result) {
    case SUCCESS: return "no error";
    case SYSTEM_ERROR: return "unhandled system error";
    case INTERNAL_ERROR: return "internal error";
    case INVALID_USAGE: return "invalid usage";
    case REMOTE_ERROR: return "remote process exited or there was a network error";
    default: return "unknown result code";
  }
}

int ncclGetUniqueId(UniqueId* id) {
  std::lock_guard lock(device_mutex);
  *id = {cliques.size() + 1, {}};
  cliques.try_emplace(id->number);
  return SUCCESS;
}

// It returns once all ranks have called it.
int ncclCommInitRank(Communicator** communicator, int ranks, UniqueId id, int rank) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  *communicator = nullptr;
  require(cliques.count(id.number), "ncclCommInitRank with an id that ncclGetUniqueId did not give");
  require(rank >= 0 && rank < ranks, "ncclCommInitRank with a rank outside the count of ranks");
  Clique& clique = cliques[id.number];
  if (clique.members.empty()) clique.members.resize(ranks);
  require(clique.members.size() == static_cast<size_t>(ranks), "the ranks disagree on the count of ranks");
  require(!clique.members[rank], "ncclCommInitRank twice with one id and one rank");
  clique.members[rank] = new Communicator{&clique, rank, current_device};
  progress.notify_all();

  if (machine.nccl.init_hangs) wait_forever();
  wait_until([&] { return is_complete(clique); });
  if (machine.nccl.init_fails) return SYSTEM_ERROR;
  if (shares_a_device(clique)) return INVALID_USAGE;
  *communicator = clique.members[rank];
  return SUCCESS;
}

int ncclAllReduce(const f32* send, f32* receive, size_t count, int type, int reduction, Communicator* communicator,
                  void* stream) {
  require(reduction == SUM, "ncclAllReduce with other than a sum, which the stand-in does not model");
  return call_collective({Collective::ALL_REDUCE, communicator, send, receive, count}, type, stream);
}

int ncclAllGather(const f32* send, f32* receive, size_t count, int type, Communicator* communicator, void* stream) {
  return call_collective({Collective::ALL_GATHER, communicator, send, receive, count}, type, stream);
}

int ncclCommGetAsyncError(Communicator* communicator, int* error) {
  std::lock_guard lock(device_mutex);
  *error = live(__func__, communicator).clique->has_remote_error ? REMOTE_ERROR : SUCCESS;
  return SUCCESS;
}

// It frees this rank's streams alone. The other ranks stay stuck until they are aborted too.
int ncclCommAbort(Communicator* communicator) {
  std::lock_guard lock(device_mutex);
  live(__func__, communicator).state = Communicator::ABORTED;
  run_backlogs();
  return SUCCESS;
}

// It waits for the rank's collectives.
int ncclCommDestroy(Communicator* handle) {
  std::lock_guard lock(device_mutex);
  Communicator& communicator = live(__func__, handle);
  require(!communicator.is_in_a_graph(), "ncclCommDestroy while a graph holds the communicator's collectives");
  communicator.state = Communicator::DESTROYED;
  wait_until([&] { return communicator.ended == communicator.enqueued; });
  return SUCCESS;
}

}  // extern "C"
