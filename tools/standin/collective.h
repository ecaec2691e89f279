// Collectives. Each rank's nth is matched with the others' nth, and it runs once all their streams have come to it.
#pragma once

#include <memory>

#include "runtime.h"
#include "stream.h"

struct Communicator;
struct Meeting;

// The ranks that were started with one unique id.
struct Clique {
  // By rank. One that has not called ncclCommInitRank yet is null.
  std::vector<Communicator*> members;
  // By their number, the collectives that some ranks have enqueued and others have not.
  std::map<long, std::shared_ptr<Meeting>> meetings;
  bool has_remote_error = false;
};

// What an ncclComm_t points to: one rank. It is never freed, so that a use after its end can be told.
struct Communicator {
  enum State { LIVE, ABORTED, DESTROYED };
  Clique* clique;
  int rank;
  Device* device;
  State state = LIVE;
  // How many collectives it has given to streams, directly or in a replay, and how many of them have ended.
  long enqueued = 0, ended = 0;
  // Each node of a graph that holds one of its collectives shares this.
  std::shared_ptr<char> graph_token = std::make_shared<char>();

  int ranks() const { return clique->members.size(); }
  bool is_in_a_graph() const { return graph_token.use_count() > 1; }
  void require_live(const char* call) const;
};

// One rank's call of a collective over f32. A graph keeps a copy.
struct Collective {
  enum Operation { ALL_REDUCE, ALL_GATHER };
  Operation operation;
  Communicator* communicator;
  const f32* send;
  f32* receive;
  // The elements that each rank sends.
  u64 count;
  bool is_captured = false;

  const char* name() const { return operation == ALL_REDUCE ? "ncclAllReduce" : "ncclAllGather"; }
  u64 received_count() const { return operation == ALL_REDUCE ? count : count * communicator->ranks(); }
  void check_buffers() const;
};

// Gives a collective to a stream, or to its capture.
void submit_collective(Stream& stream, const Collective& collective);
