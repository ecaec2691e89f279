// The calls of libcublas that hipc makes. They are in the driver's library, to share its memory and its streams.

#include <algorithm>

#include "call.h"
#include "memory.h"
#include "numerics.h"
#include "report.h"

namespace {

// From cublas_api.h and library_types.h, whose package is too large to ask for.
constexpr int STATUS_SUCCESS = 0, OP_N = 0, R_32F = 0, R_16BF = 14, COMPUTE_32F = 68;
constexpr u64 WORKSPACE_ALIGNMENT = 256;

// Device memory that the caller lends to the library. At address 0, the library uses a pool of its own.
struct Workspace {
  u64 address = 0, bytes = 0;

  bool is_lent() const { return address != 0; }
  bool is_live() const { return is_allocated(address, std::max<u64>(bytes, 1)); }
};

// What a cublasHandle_t points to.
struct Handle {
  Device* device;
  // Null is the default stream, which cannot be captured.
  void* stream = nullptr;
  Workspace workspace = {};
};

// A matrix as the product sees it. In memory it is column-major, and perhaps transposed.
template <class Element> struct Operand {
  Element* data;
  long rows, columns, leading;
  bool transposed;

  Element& at(long row, long column) const {
    return transposed ? data[column + row * leading] : data[row + column * leading];
  }

  void check(const Device* device) const {
    require(leading >= (transposed ? columns : rows), "cublasGemmEx has a leading dimension that is too small");
    u64 bytes = (&at(rows - 1, columns - 1) + 1 - data) * sizeof(Element);
    require_range("cublasGemmEx", device, reinterpret_cast<u64>(data), bytes);
  }
};

f64 dot(const Operand<const u16>& a, long row, const Operand<const u16>& b, long column) {
  auto product = [&](long i) { return f64{from_bf16(a.at(row, i))} * from_bf16(b.at(i, column)); };
  f64 sum = 0;
  if (!machine.rounds_coarsely) {
    for (long i = 0; i < a.columns; i++) sum += product(i);
    return sum;
  }
  for (long first = 0; first < a.columns; first += PRODUCTS_AT_ONCE) {
    f64 products[PRODUCTS_AT_ONCE];
    for (long i = 0; i < PRODUCTS_AT_ONCE; i++) products[i] = first + i < a.columns ? product(first + i) : 0;
    sum = add_coarsely(sum, products);
  }
  return sum;
}

// One call of cublasGemmEx: c = alpha * a * b + beta * c. A graph keeps a copy, so its arguments are frozen.
struct Gemm {
  const Device* device;
  Operand<const u16> a, b;
  Operand<f32> c;
  f32 alpha, beta;
  Workspace workspace;
  bool is_captured;

  bool is_empty() const { return c.rows == 0 || c.columns == 0; }

  void check() const {
    require(!workspace.is_lent() || workspace.is_live(), "cublasGemmEx with a workspace that has been freed");
    if (is_empty()) return;
    a.check(device);
    b.check(device);
    c.check(device);
  }

  void run() const {
    // Memory may have been freed since the capture.
    check();
    counts.gemms++;
    counts.replayed_gemms += is_captured;
    if (is_empty()) return;
    note_device_write(reinterpret_cast<u64>(c.data));
    if (!machine.executes) return;

    for (long column = 0; column < c.columns; column++) {
      for (long row = 0; row < c.rows; row++) {
        const f64 sum = dot(a, row, b, column);
        // With a beta of zero, C may hold NaN and is not read.
        c.at(row, column) = alpha * sum + (beta == 0 ? 0 : beta * c.at(row, column));
      }
    }
  }
};

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  *handle = new Handle{current_device};
  return STATUS_SUCCESS;
}

int cublasDestroy_v2(Handle* handle) {
  Call call(__func__, Call::WAITS_FOR_DEVICE);
  call.require_own(handle->device, "a handle");
  wait_for_device(*handle->device);
  delete handle;
  return STATUS_SUCCESS;
}

int cublasGetVersion_v2(Handle*, int* version) {
  *version = machine.cublas_version;
  return STATUS_SUCCESS;
}

// The real one always goes back to its own pool here, even if the stream is the same.
int cublasSetStream_v2(Handle* handle, void* stream) {
  Call call(__func__, Call::CAPTURABLE);
  require(!stream || call.any_stream(stream).device == handle->device, "cublasSetStream with another device's stream");
  handle->stream = stream;
  handle->workspace = {};
  return STATUS_SUCCESS;
}

int cublasSetWorkspace_v2(Handle* handle, void* address, size_t bytes) {
  Call call(__func__, Call::CAPTURABLE);
  const Workspace workspace{reinterpret_cast<u64>(address), bytes};
  require_range("cublasSetWorkspace", handle->device, workspace.address, std::max<u64>(bytes, 1));
  require(workspace.address % WORKSPACE_ALIGNMENT == 0, "cublasSetWorkspace with memory not aligned to 256 bytes");
  handle->workspace = workspace;
  return STATUS_SUCCESS;
}

int cublasGemmEx(const Handle* handle, int a_operation, int b_operation, int m, int n, int k, const f32* alpha,
                 const u16* a_data, int a_type, int a_leading, const u16* b_data, int b_type, int b_leading,
                 const f32* beta, f32* c_data, int c_type, int c_leading, int compute_type, int) {
  Call call(__func__, Call::CAPTURABLE);
  call.require_own(handle->device, "a handle");
  Stream& stream = call.stream(handle->stream);
  require(a_type == R_16BF && b_type == R_16BF && c_type == R_32F && compute_type == COMPUTE_32F,
          "cublasGemmEx with types other than bf16 * bf16 -> f32, which the stand-in does not model");
  require(handle->stream || !capturing_stream, "cublasGemmEx on the default stream while a graph is being captured");
  const bool is_captured = stream.capture != nullptr;
  if (is_captured) {
    // Without one, the real library would allocate inside the capture.
    require(handle->workspace.is_lent(), "a captured cublasGemmEx with no cublasSetWorkspace after cublasSetStream");
  }
  const Operand<const u16> a{a_data, m, k, a_leading, a_operation != OP_N};
  const Operand<const u16> b{b_data, k, n, b_leading, b_operation != OP_N};
  const Operand<f32> c{c_data, m, n, c_leading, false};
  const Gemm gemm{handle->device, a, b, c, *alpha, *beta, handle->workspace, is_captured};
  gemm.check();
  submit(stream, {Work::GEMM, [gemm] { gemm.run(); }});
  return STATUS_SUCCESS;
}

}  // extern "C"
