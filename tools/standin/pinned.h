// Pinned host memory. A device reads it at some time between an upload's call and the host's wait for that upload.
#pragma once

#include "runtime.h"
#include "stream.h"

void* allocate_pinned(Device& device, u64 bytes);
void release_pinned(void* address);
// Whether the range starts in pinned memory. It must then end in the same block.
bool is_pinned(const void* address, u64 bytes);

// Remembers what an upload reads, until the host has waited for it.
void begin_upload(const void* from, u64 bytes, Position position);
// Checks and forgets the uploads that the host has waited for.
void finish_awaited_uploads();
