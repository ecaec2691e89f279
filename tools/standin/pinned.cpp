#include "pinned.h"

#include <sys/mman.h>

#include <algorithm>
#include <list>

#include "memory.h"
#include "report.h"

namespace {

// What one call of cuMemHostAlloc gave.
struct Block {
  Device* device;
  u64 bytes;
};

// An upload that the host has not waited for, with the bytes as they were at its call.
struct Upload {
  const u8* from;
  std::vector<u8> bytes;
  Position position;

  bool reads(const u8* start, u64 count) const { return from < start + count && start < from + bytes.size(); }

  // A device that has failed reads nothing more.
  bool is_void() const { return position.stream->device->has_failed(); }

  void require_unchanged() const {
    const bool is_unchanged = std::equal(bytes.begin(), bytes.end(), from);
    require(is_unchanged, "pinned memory is changed before the host has waited for its upload");
  }
};

std::map<const u8*, Block>& blocks = lasting<std::map<const u8*, Block>>();
std::list<Upload>& uploads = lasting<std::list<Upload>>();

}  // namespace

void* allocate_pinned(Device& device, u64 bytes) {
  u8* start = map_pages(bytes);
  blocks[start] = {&device, bytes};
  device.pinned_blocks++;
  return start;
}

void release_pinned(void* address) {
  const auto found = blocks.find(static_cast<u8*>(address));
  require(found != blocks.end(), "a free of pinned memory that is not allocated");
  const auto& [start, block] = *found;
  finish_awaited_uploads();
  for (const Upload& upload : uploads)
    require(!upload.reads(start, block.bytes), "pinned memory is freed before the host has waited for its upload");
  munmap(address, block.bytes);
  block.device->pinned_blocks--;
  blocks.erase(found);
}

bool is_pinned(const void* address, u64 bytes) {
  const u8* first = static_cast<const u8*>(address);
  const auto after = blocks.upper_bound(first);
  if (after == blocks.begin()) return false;
  const auto& [start, block] = *std::prev(after);
  if (first >= start + block.bytes) return false;
  require(first + bytes <= start + block.bytes, "a copy reaches outside a block of pinned memory");
  return true;
}

void begin_upload(const void* from, u64 bytes, Position position) {
  const u8* first = static_cast<const u8*>(from);
  // The bytes may be back as they were by the time of the wait.
  for (const Upload& earlier : uploads)
    if (earlier.reads(first, bytes) && !earlier.is_void()) earlier.require_unchanged();
  uploads.push_back({first, {first, first + bytes}, position});
}

void finish_awaited_uploads() {
  uploads.remove_if([](const Upload& upload) { return upload.is_void(); });
  const auto is_awaited = [](const Upload& upload) { return upload.position.is_awaited_by_host(); };
  for (const Upload& upload : uploads)
    if (is_awaited(upload)) upload.require_unchanged();
  uploads.remove_if(is_awaited);
}
