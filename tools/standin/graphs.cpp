// The calls of libcuda that capture and replay graphs.

#include <cuda.h>

#include "call.h"
#include "report.h"

static size_t bytes_of(const Graph& graph) { return graph.nodes.size() * machine.graph_node_bytes; }

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a mode of capture that the stand-in does not model");
  require(handle, "a capture of the default stream");
  Stream& stream = call.stream(handle);
  stream.capture = new Graph{stream.device, {}};
  stream.last_work = Work::MEMORY;
  stream.device->open_captures++;
  capturing_stream = &stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  Call call(__func__, Call::CAPTURABLE);
  Stream& stream = call.stream(handle);
  require(capturing_stream == &stream, "a capture ends that never began on this thread");
  *graph = reinterpret_cast<CUgraph>(stream.capture);
  stream.capture = nullptr;
  stream.last_work = Work::MEMORY;
  stream.device->open_captures--;
  capturing_stream = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph handle, unsigned long long) {
  Call call(__func__, Call::CAPTURABLE);
  const Graph& graph = *reinterpret_cast<Graph*>(handle);
  call.require_own(graph.device, "a graph");
  if (bytes_of(graph) > graph.device->free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  graph.device->graph_bytes += bytes_of(graph);
  counts.graphs++;
  *executable = reinterpret_cast<CUgraphExec>(new Graph(graph));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  Call call(__func__, Call::NOT_IN_CAPTURE);
  Stream& stream = call.stream(handle);
  const Graph& graph = *reinterpret_cast<Graph*>(executable);
  call.require_own(graph.device, "a graph");
  counts.replays++;
  stream.last_work = Work::MEMORY;
  for (size_t nth = 0; nth < graph.nodes.size(); nth++) {
    const bool is_lost = machine.has_graph_fault && nth + 2 == graph.nodes.size();
    if (!is_lost) graph.nodes[nth](stream);
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
  std::lock_guard lock(device_mutex);
  delete reinterpret_cast<Graph*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  std::lock_guard lock(device_mutex);
  const Graph* graph = reinterpret_cast<Graph*>(executable);
  graph->device->graph_bytes -= bytes_of(*graph);
  delete graph;
  return CUDA_SUCCESS;
}
