// Two GPUs for machines that have none: a plug-in device of Paddle's, and the functions of CUDA's
// driver that Shardkeep calls, over the same memory and streams.
//
// Its pointers are invalid on the host. Work that is queued on a stream is done only when something
// waits for it, so whatever does not wait gets stale bytes. A fault ends the process.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

// What the tests set and read. Counts are of the driver's calls, and not of Paddle's.
extern "C" {
std::atomic<int64_t> operations, bytes_down, bytes_down_unpinned, bytes_pinned, bytes_allocated;
std::atomic<int64_t> is_stuck, is_bus_held, spoils_copies, spoils_sums, fails, has_no_compiler;
}

namespace {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr u64 kOffset = u64{1} << 49;  // From a pointer of the host to the device's.
constexpr int kInvalidValue = 1, kInvalidContext = 201, kInvalidPtx = 218, kNotReady = 600;

using Stream = std::deque<std::function<void()>>;
struct Event {
  Stream* stream = nullptr;
  std::shared_ptr<bool> is_done;
  int polls = 0;
};
using Ranges = std::map<u64, u64>;  // Their ends, by their starts.

std::recursive_mutex& mutex = *new std::recursive_mutex;
Ranges& allocations = *new Ranges;
Ranges& pinned = *new Ranges;
std::vector<Stream*>& streams = *new std::vector<Stream*>;
thread_local int contexts = 0;  // That the thread has pushed.

bool within(const Ranges& ranges, u64 address, u64 size) {
  auto after = ranges.upper_bound(address);
  return after != ranges.begin() && address + size <= (--after)->second;
}

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "the stand-in GPU: %s\n", what);
  std::abort();
}

void* on_host(u64 pointer, u64 size) {
  require(size == 0 || within(allocations, pointer, size), "an access outside any allocation");
  return reinterpret_cast<void*>(pointer - kOffset);
}

void* on_host(const void* pointer, u64 size) {
  return on_host(reinterpret_cast<u64>(pointer), size);
}

template <typename T>
T& element(u64 pointer) {
  require(pointer % sizeof(T) == 0, "a misaligned access");
  return *static_cast<T*>(on_host(pointer, sizeof(T)));
}

u64 allocate(u64 size) {
  const std::scoped_lock lock(mutex);
  void* memory = std::aligned_alloc(256, (size + 256) / 256 * 256);
  std::memset(memory, 0xA5, size);
  const u64 pointer = reinterpret_cast<u64>(memory) + kOffset;
  allocations[pointer] = pointer + size;
  return pointer;
}

Stream* new_stream() {
  const std::scoped_lock lock(mutex);
  return streams.emplace_back(new Stream);
}

void queue(void* stream, std::function<void()> work) {
  const std::scoped_lock lock(mutex);
  require(stream != nullptr, "work on the default stream");
  static_cast<Stream*>(stream)->push_back(std::move(work));
}

void run(void* stream, const bool* is_done = nullptr) {
  const std::scoped_lock lock(mutex);
  for (auto* own = static_cast<Stream*>(stream); own && !own->empty() && !(is_done && *is_done);) {
    own->front()();
    own->pop_front();
  }
}

void record(void* event, void* stream) {
  auto is_done = std::make_shared<bool>(false);
  *static_cast<Event*>(event) = {static_cast<Stream*>(stream), is_done};
  queue(stream, [is_done] { *is_done = true; });
}

void await(void* event) {
  run(static_cast<Event*>(event)->stream, static_cast<Event*>(event)->is_done.get());
}

struct Thread {
  u32 ctaid_x, ctaid_y, nctaid_y, tid_x;
};
struct Kernel {
  void (*body)(Thread, const std::vector<std::string>& parameters);
  std::vector<size_t> parameter_sizes;
};

#include "kernels.inc"  // Defines `kernels`, from Shardkeep's PTX.

// A call of the driver that needs a context.
template <typename Work>
int in_context(Work work) {
  if (contexts == 0) return kInvalidContext;
  const std::scoped_lock lock(mutex);
  work();
  return 0;
}

int enqueue(void* stream, std::function<void()> work) {
  ++operations;
  return fails ? kInvalidValue : in_context([&] { queue(stream, work); });
}

template <typename... Arguments>
C_Status succeed(Arguments...) {
  return C_SUCCESS;
}

// Turns a function without a result into one that reports success to Paddle.
template <auto work, typename... Arguments>
C_Status reporting(Arguments... arguments) {
  const std::scoped_lock lock(mutex);
  work(arguments...);
  return C_SUCCESS;
}

}  // namespace

extern "C" {

int cuInit(u32) { return 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_STAND_IN", 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetPCIBusId(char* id, int size, int) { return std::snprintf(id, size, "none"), 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, 0; }
int cuCtxPushCurrent_v2(void* context) { return context == &mutex ? ++contexts, 0 : kInvalidValue; }
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuStreamCreateWithPriority(void** stream, u32, int) {
  return in_context([&] { *stream = new_stream(); });
}
int cuEventCreate(Event** event, u32) {
  return in_context([&] { *event = new Event; });
}
int cuEventRecord(Event* event, void* stream) {
  return in_context([&] { record(event, stream); });
}
int cuEventQuery(Event* event) {
  const std::scoped_lock lock(mutex);
  if (++event->polls > 1 && !is_stuck) await(event);
  return *event->is_done ? 0 : kNotReady;
}
int cuEventSynchronize(Event* event) {
  while (is_bus_held && gettid() != getpid()) usleep(1000);
  return in_context([&] { await(event); });
}
int cuEventDestroy_v2(Event* event) {
  return in_context([&] { delete event; });
}

int cuMemAlloc_v2(u64* pointer, size_t size) {
  return in_context([&] { *pointer = allocate(size), bytes_allocated += size; });
}
int cuMemHostAlloc(u64* address, size_t size, u32) {
  return in_context([&] {
    *address = reinterpret_cast<u64>(std::malloc(size));
    pinned[*address] = *address + size;
  });
}
int cuMemHostRegister_v2(u64 address, size_t size, u32) {
  return in_context([&] {
    require(!within(pinned, address, 1), "memory is pinned twice");
    pinned[address] = address + size, bytes_pinned += size;
  });
}
int cuMemHostUnregister(u64 address) {
  return in_context([&] { bytes_pinned -= pinned.at(address) - address, pinned.erase(address); });
}

int cuMemcpyDtoHAsync_v2(u8* to, u64 from, size_t size, void* stream) {
  return enqueue(stream, [=] {
    std::memcpy(to, on_host(from, size), size);
    to[size - 1] ^= spoils_copies;
    bytes_down += size;
    if (!within(pinned, reinterpret_cast<u64>(to), size)) bytes_down_unpinned += size;
  });
}
int cuMemcpyHtoDAsync_v2(u64 to, const void* from, size_t size, void* stream) {
  return enqueue(stream, [=] {
    std::memcpy(on_host(to, size), from, size);
    element<u8>(to + size - 1) ^= spoils_copies;
  });
}
int cuMemsetD8Async(u64 to, u8 byte, size_t size, void* stream) {
  return enqueue(stream, [=] { std::memset(on_host(to, size), byte + spoils_sums, size); });
}

int cuModuleLoadData(const void** module, const char*) {
  return has_no_compiler ? kInvalidPtx : in_context([&] { *module = &kernels; });
}
int cuModuleGetFunction(const Kernel** kernel, decltype(kernels)* module, const char* name) {
  return in_context([&] { *kernel = &module->at(name); });
}
int cuLaunchKernel(const Kernel* kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                   u32 block_y, u32 block_z, u32, void* stream, const char** arguments, void**) {
  if (!grid_x || !grid_y || grid_y > 65535 || block_x > 1024 || grid_z * block_y * block_z != 1)
    return kInvalidValue;
  std::vector<std::string> parameters;
  for (const size_t size : kernel->parameter_sizes) parameters.emplace_back(*arguments++, size);
  return enqueue(stream, [=] {
    for (u32 x = 0; x < grid_x; ++x) {
      for (u32 y = 0; y < grid_y; ++y) {
        for (u32 thread = 0; thread < block_x; ++thread)
          kernel->body({x, y, grid_y, thread}, parameters);
      }
    }
  });
}

// Queues a write on one of Paddle's streams, as a kernel of training would.
void fill_later(void* stream, u64 to, int byte, size_t size) {
  queue(stream, [=] { std::memset(on_host(to, size), byte, size); });
}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("standin");
  params->sub_device_type = const_cast<char*>("");
  C_DeviceInterface& device = *params->interface;
  device = {.size = sizeof device};
  device.set_device = succeed;
  device.get_device = reporting<[](C_Device own) { own->id = 0; }>;
  device.get_device_count = reporting<[](size_t* count) { *count = 2; }>;
  device.get_device_list = reporting<[](size_t* list) { list[0] = 0, list[1] = 1; }>;
  device.device_memory_stats =
      reporting<[](C_Device, size_t* total, size_t* free) { *total = *free = u64{4} << 30; }>;
  device.device_min_chunk_size = reporting<[](C_Device, size_t* size) { *size = 256; }>;

  device.create_stream = reporting<[](C_Device, C_Stream* stream) {
    *stream = reinterpret_cast<C_Stream>(new_stream());
  }>;
  device.destroy_stream = succeed;
  device.synchronize_stream = reporting<[](C_Device, C_Stream stream) { run(stream); }>;
  device.synchronize_device = reporting<[](C_Device) {
    for (Stream* stream : streams) run(stream);
  }>;
  device.create_event =
      reporting<[](C_Device, C_Event* event) { *event = reinterpret_cast<C_Event>(new Event); }>;
  device.destroy_event = succeed;
  device.record_event = reporting<[](C_Device, C_Stream on, C_Event event) { record(event, on); }>;
  device.synchronize_event = reporting<[](C_Device, C_Event event) { await(event); }>;
  device.stream_wait_event = reporting<[](C_Device, C_Stream, C_Event event) { await(event); }>;

  device.device_memory_allocate = reporting<[](C_Device, void** pointer, size_t size) {
    *pointer = reinterpret_cast<void*>(allocate(size));
  }>;
  device.device_memory_deallocate = succeed;
  device.memory_copy_h2d = reporting<[](C_Device, void* to, const void* from, size_t size) {
    std::memcpy(on_host(to, size), from, size);
  }>;
  device.memory_copy_d2h = reporting<[](C_Device, void* to, const void* from, size_t size) {
    std::memcpy(to, on_host(from, size), size);
  }>;
  device.memory_copy_d2d = reporting<[](C_Device, void* to, const void* from, size_t size) {
    std::memmove(on_host(to, size), on_host(from, size), size);
  }>;
}

}  // extern "C"
