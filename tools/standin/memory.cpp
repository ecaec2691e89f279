#include "memory.h"

#include <sys/mman.h>

#include <map>

#include "machine.h"
#include "report.h"

namespace {

// The blocks that have touched one byte.
struct History {
  u32 last_writer, first_reader;
};

// A range of global memory.
struct Allocation {
  u64 start, bytes;
  // One for each byte. A kernel's own constant table has none.
  History* history;
  // A constant table has neither, since all devices that load its kernel share it.
  Device* device = nullptr;
  Stream* last_writer = nullptr;
  Allocator allocator = Allocator::PLAIN;
  // Whether the device has written any of it. What only the host fills, such as weights, cannot race.
  bool written = false;

  bool holds(u64 address, u64 count) const { return address >= start && address + count <= start + bytes; }
};

std::map<u64, Allocation>& allocations = lasting<std::map<u64, Allocation>>();
Allocation* last_found;

Allocation* find(u64 address, u64 bytes) {
  if (last_found && last_found->holds(address, bytes)) return last_found;
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  last_found = &std::prev(after)->second;
  return last_found->holds(address, bytes) ? last_found : nullptr;
}

void check_race(History& byte, Access access, const Accessor& accessor) {
  auto is_rival = [&](u32 block) { return block >= accessor.first_block_of_launch && block != accessor.block; };
  if (access == WRITE) {
    require(!is_rival(byte.last_writer), "race: two blocks write the same byte");
    require(!is_rival(byte.first_reader), "race: a write after another block's read");
    byte.last_writer = accessor.block;
  } else if (access == VOLATILE_READ) {
    require(!is_rival(byte.last_writer) || accessor.has_fenced, "race: a volatile read with no fence before it");
  } else {
    require(!is_rival(byte.last_writer), "race: a plain read of another block's write");
    if (byte.first_reader < accessor.first_block_of_launch) byte.first_reader = accessor.block;
  }
}

// A spare page keeps allocations apart, so that an overrun never lands in a neighbour.
constexpr u64 GAP = 4096;

}  // namespace

u8* map_pages(u64 bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, "the host has no room for the device's memory");
  return static_cast<u8*>(pages);
}

u64 allocate(Stream& stream, u64 bytes, Allocator allocator) {
  u64 start = reinterpret_cast<u64>(map_pages(bytes + GAP));
  History* history = reinterpret_cast<History*>(map_pages(bytes * sizeof(History) + GAP));
  allocations[start] = {start, bytes, history, stream.device, &stream, allocator};
  stream.device->allocated_bytes += bytes;
  return start;
}

bool is_from_a_pool(u64 address) { return find(address, 1)->allocator == Allocator::POOL; }

void release(const Device* device, u64 address) {
  auto found = allocations.find(address);
  require(found != allocations.end(), "a free of memory that is not allocated");
  const Allocation& allocation = found->second;
  require(allocation.device == device, "a free of another device's memory");
  munmap(reinterpret_cast<void*>(address), allocation.bytes + GAP);
  munmap(allocation.history, allocation.bytes * sizeof(History) + GAP);
  allocation.device->allocated_bytes -= allocation.bytes;
  last_found = nullptr;
  allocations.erase(found);
}

bool is_allocated(u64 address, u64 bytes) { return bytes == 0 || find(address, bytes); }

void require_range(const char* call, const Device* device, u64 address, u64 bytes) {
  if (bytes == 0) return;
  const Allocation* allocation = find(address, bytes);
  require(allocation, call, "reaches outside an allocation");
  require(allocation->device == device, call, "touches another device's memory");
}

void note_copy_to(u64 address) { find(address, 1)->last_writer = running_stream; }

void note_device_write(u64 address) {
  Allocation* allocation = find(address, 1);
  allocation->written = true;
  allocation->last_writer = running_stream;
}

Stream& last_writer(u64 address) { return *find(address, 1)->last_writer; }

void rt_declare_table(const void* table, u64 bytes) {
  u64 start = reinterpret_cast<u64>(table);
  allocations[start] = {start, bytes, nullptr};
}

void* check_global_access(u64 address, u32 bytes, Access access, const Accessor& accessor) {
  alignas(16) static u8 stale[16];
  void* const own = reinterpret_cast<void*>(address);
  Allocation* allocation = find(address, bytes);
  require(allocation, "a global access out of bounds");
  const bool is_reachable = allocation->device == running_stream->device || !allocation->device;
  require(is_reachable, "a kernel touches another device's memory");
  const bool writes = access == WRITE || access == ATOMIC;
  if (writes) allocation->last_writer = running_stream;
  allocation->written |= writes;
  if (!allocation->written) return own;
  require(allocation->history, "a write to a constant table");
  require(access != NONCOHERENT_READ, "ld.global.nc of memory that the device writes");
  if (accessor.may_race_previous_launch) {
    require(machine.reads_early, "written memory is touched before griddepcontrol.wait");
    if (!writes) return stale;
  }
  if (access == ATOMIC) return own;
  History* history = allocation->history + (address - allocation->start);
  for (u32 i = 0; i < bytes; i++) check_race(history[i], access, accessor);
  return own;
}
