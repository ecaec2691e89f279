// Global memory. A device address is a host address, and each byte remembers which blocks touched it.
#pragma once

#include "runtime.h"
#include "stream.h"

// Blocks are numbered through the whole run, so a launch's own are those from its first on, and no record is cleared.
struct Accessor {
  u32 block, first_block_of_launch;
  bool may_race_previous_launch, has_fenced;
};

// Zeroed pages, which cost nothing until they are touched.
u8* map_pages(u64 bytes);

// Where an allocation comes from. No other device can reach a pool's memory.
enum class Allocator { PLAIN, POOL };

// Memory of the stream's device.
u64 allocate(Stream& stream, u64 bytes, Allocator allocator);
bool is_from_a_pool(u64 address);
void release(const Device* device, u64 address);
bool is_allocated(u64 address, u64 bytes);
// Requires that the range lies in one allocation of this device.
void require_range(const char* call, const Device* device, u64 address, u64 bytes);

// The running stream has copied to this allocation, or has set it.
void note_copy_to(u64 address);
// The running stream has computed into this allocation, so kernels may no longer take it for constant.
void note_device_write(u64 address);
// The stream that last wrote to this allocation in either way, or else the one that allocated it.
Stream& last_writer(u64 address);

// Gives the bytes that the access reaches.
void* check_global_access(u64 address, u32 bytes, Access access, const Accessor& accessor);
