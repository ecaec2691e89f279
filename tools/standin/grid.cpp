#include "grid.h"

#include <sys/mman.h>

#include <array>
#include <cstring>

#include "machine.h"
#include "memory.h"
#include "numerics.h"
#include "report.h"

// Saves the callee-saved registers on this stack, and resumes the other. swapcontext would make a system call.
extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl switch_stacks
  .hidden switch_stacks
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace {

constexpr u32 MOST_THREADS = 1024, STACK_BYTES = 256 << 10, PAGE_BYTES = 4096, SAVED_REGISTERS = 6, COPY_BYTES = 16;
// As a float or a bf16, it is NaN: a read of shared memory that nothing has filled shows in the result.
constexpr u8 POISON = 0xff;

enum class State { READY, BLOCK_BARRIER, WARP_BARRIER, SHUFFLE, MMA, EXITED };

struct Copy {
  void *to, *from;
  u32 group;
};

// A thread runs until it needs other threads, and then stops at a site with its operands here.
struct Lane {
  Thread thread;
  void* stack;
  State state;
  int site;
  Accessor accessor;
  bool has_waited;
  u32 offered, partner_mask, received;
  Fragments fragments;
  std::vector<Copy> copies;
  u32 open_group;
  alignas(16) u8 local[LOCAL_BYTES];
};

Lane* const lanes = lasting<std::array<Lane, MOST_THREADS>>().data();
Lane* current;
void* scheduler_stack;
Launch* launch;
u32 blocks_run;
alignas(128) u8 shared_memory[227 << 10];

void stop_at(State state, int site) {
  current->state = state;
  current->site = site;
  switch_stacks(&current->stack, scheduler_stack);
}

void thread_main() {
  launch->kernel->run(&current->thread);
  // A launch that ends early would release the next one before the previous one is done.
  const bool must_wait = launch->kernel->device->card.has_dependent_launch();
  require(current->has_waited || !must_wait, "a thread exits without griddepcontrol.wait");
  require(current->copies.empty(), "a thread exits with copies in flight");
  stop_at(State::EXITED, 0);
}

// A stack from which switch_stacks returns into thread_main.
void* fresh_stack(u32 index) {
  static u8* const stacks = [] {
    u8* all = map_pages(MOST_THREADS * STACK_BYTES);
    for (u32 i = 0; i < MOST_THREADS; i++) mprotect(all + i * STACK_BYTES, PAGE_BYTES, PROT_NONE);
    return all;
  }();
  // Staggered, or a warp's stacks would compete for one set of the host's cache.
  void** top = reinterpret_cast<void**>(stacks + (index + 1) * STACK_BYTES - index % WARP_SIZE * 128);
  top[-2] = reinterpret_cast<void*>(thread_main);
  return top - 2 - SAVED_REGISTERS;
}

void exchange(Lane* warp, State state) {
  Fragments* fragments[WARP_SIZE];
  for (int i = 0; i < WARP_SIZE; i++) {
    require(warp[i].state == state, "mma or shfl in a warp where some lanes have exited");
    fragments[i] = &warp[i].fragments;
    if (state == State::SHUFFLE) warp[i].received = warp[(i ^ warp[i].partner_mask) % WARP_SIZE].offered;
  }
  if (state == State::MMA) multiply_fragments(fragments);
}

// Runs a warp to its next block barrier and gives a lane that stands there, or runs it to its end and gives none.
const Lane* run_warp(Lane* warp) {
  for (;;) {
    const Lane* leader = nullptr;
    for (current = warp; current < warp + WARP_SIZE; current++) {
      if (current->state == State::EXITED) continue;
      switch_stacks(&scheduler_stack, current->stack);
      if (current->state == State::EXITED) continue;
      if (!leader) leader = current;
      require(current->site == leader->site, "a warp is split between two collective instructions");
    }
    if (!leader || leader->state == State::BLOCK_BARRIER) return leader;
    if (leader->state != State::WARP_BARRIER) exchange(warp, leader->state);
  }
}

void start_block(u64 block, u32 first_block) {
  const u32* grid = launch->grid;
  u32 x = block % grid[0], y = block / grid[0] % grid[1], z = block / grid[0] / grid[1];
  blocks_run++;
  std::memset(shared_memory, POISON, launch->shared_bytes);
  for (u32 index = 0; index < launch->threads; index++) {
    Lane& lane = lanes[index];
    lane.thread = {index, {x, y, z}, shared_memory, launch->parameters.data(), lane.local};
    lane.stack = fresh_stack(index);
    lane.state = State::READY;
    lane.accessor = {blocks_run, first_block, launch->overlaps, false};
    lane.has_waited = false;
    lane.open_group = 0;
  }
}

void run_block(bool backwards) {
  const u32 warps = launch->threads / WARP_SIZE;
  const Lane* first_waiting;
  do {
    first_waiting = nullptr;
    for (u32 nth = 0; nth < warps; nth++) {
      const Lane* waiting = run_warp(lanes + WARP_SIZE * (backwards ? warps - 1 - nth : nth));
      if (!first_waiting) first_waiting = waiting;
      require(!waiting || waiting->site == first_waiting->site, "warps wait at different barriers");
    }
  } while (first_waiting);
}

Space space_of(u64 generic_address) {
  if (generic_address - reinterpret_cast<u64>(shared_memory) < sizeof shared_memory) return SHARED;
  return generic_address - reinterpret_cast<u64>(current->local) < LOCAL_BYTES ? LOCAL : GLOBAL;
}

}  // namespace

void execute(Launch& next) {
  Device& device = *next.kernel->device;
  device.launches++;
  device.overlapped_launches += next.overlaps;
  counts.launches++;
  counts.overlapped_launches += next.overlaps;
  if (!machine.executes) return;
  launch = &next;
  running_kernel = launch->kernel->path;
  require(launch->threads % WARP_SIZE == 0, "a block with a partial warp, which the stand-in does not model");
  // Every other launch runs its blocks and warps backwards, so that a kernel that relies on one order goes wrong.
  const bool backwards = device.launches % 2 == 0;
  const u32 first_block = blocks_run + 1;
  const u64 blocks = u64{launch->grid[0]} * launch->grid[1] * launch->grid[2];
  for (u64 nth = 0; nth < blocks; nth++) {
    start_block(backwards ? blocks - 1 - nth : nth, first_block);
    run_block(backwards);
  }
  running_kernel.clear();
}

void* rt_access(Space space, u64 address, u32 bytes, Access access) {
  require(address % bytes == 0, "a misaligned access");
  if (space == GENERIC) {
    space = space_of(address);
    if (space == SHARED) address -= reinterpret_cast<u64>(shared_memory);
  }
  if (space == SHARED) {
    u64 offset = static_cast<u32>(address);
    require(offset + bytes <= launch->shared_bytes, "a shared access out of bounds");
    return shared_memory + offset;
  }
  if (space == GLOBAL) return check_global_access(address, bytes, access, current->accessor);
  return reinterpret_cast<void*>(address);
}

void rt_fence() { current->accessor.has_fenced = true; }

void rt_wait_for_previous_launch() {
  current->has_waited = true;
  current->accessor.may_race_previous_launch = false;
}

void rt_block_barrier(int site) { stop_at(State::BLOCK_BARRIER, site); }

void rt_warp_barrier(int site) { stop_at(State::WARP_BARRIER, site); }

u32 rt_shuffle_xor(int site, u32 value, u32 lane_mask, u32 clamp, u32 members) {
  require(clamp == WARP_SIZE - 1 && members == ~0u, "shfl over part of a warp, which the stand-in does not model");
  current->offered = value;
  current->partner_mask = lane_mask;
  stop_at(State::SHUFFLE, site);
  return current->received;
}

void rt_mma(int site, const u32 operands[10], u32 results[4]) {
  std::memcpy(&current->fragments, operands, sizeof(Fragments));
  stop_at(State::MMA, site);
  std::memcpy(results, current->fragments.c, sizeof(Fragments::c));
}

// The bytes arrive as late as the rules allow, and until then the destination is poison.
void rt_copy_async(u64 shared_address, u64 global_address) {
  void* to = rt_access(SHARED, shared_address, COPY_BYTES, WRITE);
  std::memset(to, POISON, COPY_BYTES);
  current->copies.push_back({to, rt_access(GLOBAL, global_address, COPY_BYTES, READ), current->open_group});
}

void rt_commit_copies() { current->open_group++; }

void rt_wait_for_copies(u32 pending_groups) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending_groups < current->open_group; ++copy)
    std::memcpy(copy->to, copy->from, COPY_BYTES);
  copies.erase(copies.begin(), copy);
}
