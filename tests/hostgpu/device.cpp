// The GPU half of MLX's backend interface, for a wheel that was built without one.
// Each primitive is queued on the stream's worker thread and computed by the CPU's kernel.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "mlx/fast_primitives.h"
#include "mlx/mlx.h"

namespace mx = mlx::core;

namespace {

// The order is that of `MOMENTS` in __init__.py.
enum class Moment { at_eval, at_synchronize, crash, hang };

struct Fault {
  std::string message;
  Moment moment;
  long runs_spared, strikes_left;
};

std::mutex mutex;  // Python threads evaluate without the GIL.
std::map<std::string, Fault> faults;
std::map<std::string, long> launches;
std::string unreported;
size_t working_set = 0;
void (*run_on_cpu)(mx::array&);

std::string name_of(const mx::array& output) {
  std::string name = output.primitive().name();
  return name.starts_with("Compiled") ? "Compiled" : name;  // The rest lists what was fused.
}

std::string type_of(const mx::array& array) {
  std::ostringstream text;
  text << array.dtype();
  return text.str();
}

// The same queue, under a label for which MLX's ops choose their CPU form.
mx::Stream as_cpu(mx::Stream stream) { return mx::Stream(stream.index, mx::Device::cpu); }

// Metal raises these while it encodes a kernel, after the graph was built without complaint.
void refuse_as_metal_does(const std::string& name, const mx::array& output) {
  const auto& inputs = output.inputs();
  const mx::array& first = inputs.empty() ? output : inputs[0];
  auto is_one_of = [&](std::initializer_list<const char*> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  if (name.starts_with("ScatterAxis") && output.itemsize() == 8)
    throw std::invalid_argument("[ScatterAxis::eval_gpu] Does not support " + type_of(output));
  bool scatters = name.starts_with("Scatter");
  if ((name == "Gather" || scatters) && inputs.size() > (scatters ? 22 : 21))
    throw std::runtime_error(std::string(scatters ? "[Scatter" : "[Gather") +
                             "::eval_gpu] Gathering with more than 20 index arrays not yet supported.");
  if (name == "Arange" && output.dtype() == mx::complex64)
    throw std::runtime_error("[Arange::eval_gpu] Does not support type.");
  if ((is_one_of({"ArgReduce", "ArcSinh", "ArcCosh", "ArcTanh"}) && first.dtype() == mx::complex64) ||
      (name == "CumLogAddExp" && mx::issubdtype(first.dtype(), mx::integer)))
    throw std::runtime_error("[metal::Device] Unable to load function " + name + type_of(first) + "\n");
  if (name == "FFT") {
    for (size_t axis : std::get<0>(static_cast<mx::FFT&>(output.primitive()).state())) {
      size_t length = std::max(first.shape(axis), output.shape(axis));
      size_t padded = std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1);
      if (padded > 1 << 24)
        throw std::runtime_error("[FFT] GPU FFT is not supported for size " + std::to_string(padded) +
                                 ", the largest supported size is 16777216. Run the FFT on the CPU stream instead.");
    }
  }
}

// Returns whether the primitive's result must be spoilt.
bool apply_planted_fault(const std::string& name) {
  auto found = faults.find(name);
  if (found == faults.end()) return false;
  Fault& fault = found->second;
  if (fault.runs_spared-- > 0 || fault.strikes_left == 0) return false;
  fault.strikes_left--;
  if (fault.moment == Moment::crash) raise(SIGSEGV);
  while (fault.moment == Moment::hang) pause();
  if (fault.moment == Moment::at_eval) throw std::runtime_error(fault.message);
  unreported = fault.message;
  return true;
}

// A nested mx::eval could wait for the evaluation that is under way, so this queues by hand.
void queue_graph(mx::array array) {
  if (array.status() != mx::array::Status::unscheduled) return;
  for (const auto& input : array.inputs()) queue_graph(input);
  run_on_cpu(array);
  for (auto& output : array.outputs()) output.set_status(mx::array::Status::evaluated);
}

// For a kernel that Metal has and the CPU lacks, the same result from kernels that the CPU has.
std::optional<mx::array> substitute_for(const std::string& name, const mx::array& output) {
  mx::Stream stream = as_cpu(output.primitive().stream());
  std::vector<mx::array> inputs = output.inputs();
  if ((name == "GatherMM" || name == "BlockMaskedMM") && output.itemsize() == 2) {
    for (auto& input : inputs)
      if (input.dtype() == output.dtype()) input = mx::astype(input, mx::float32, stream);
    mx::array wide(output.shape(), mx::float32, output.primitive_ptr(), inputs);
    return mx::astype(wide, output.dtype(), stream);
  }
  if (name == "Quantize") {
    auto [_, group, bits, mode, dequantizes] = static_cast<mx::fast::Quantize&>(output.primitive()).state();
    if (!dequantizes) return {};
    std::optional<mx::array> biases;
    if (mode == mx::QuantizationMode::Affine) biases = inputs[2];
    const char* modes[] = {"affine", "mxfp4", "mxfp8", "nvfp4"};
    return mx::dequantize(inputs[0], inputs[1], biases, group, bits, modes[int(mode)], {}, output.dtype(), stream);
  }
  return {};
}

void eval(mx::array& output) {
  std::string name = name_of(output);
  std::lock_guard lock(mutex);
  refuse_as_metal_does(name, output);
  bool spoilt = apply_planted_fault(name);
  if (mx::get_active_memory() + output.nbytes() > working_set)
    throw std::runtime_error(
        "[METAL] Command buffer execution failed: Insufficient Memory "
        "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).");
  launches[name]++;
  if (auto result = substitute_for(name, output)) {
    queue_graph(*result);
    output.copy_shared_buffer(*result);
  } else {
    run_on_cpu(output);
  }
  if (spoilt) {
    mx::synchronize(as_cpu(output.primitive().stream()));
    std::memset(output.data<char>(), 0, output.data_size() * output.itemsize());
  }
}

void synchronize(mx::Stream stream) {
  mx::synchronize(as_cpu(stream));
  std::lock_guard lock(mutex);
  if (!unreported.empty()) throw std::runtime_error(std::exchange(unreported, ""));
}

const auto& device_info(int) {
  static thread_local std::unordered_map<std::string, std::variant<std::string, size_t>> info;
  info["device_name"] = "host-computed GPU";
  info["max_recommended_working_set_size"] = info["max_buffer_length"] = working_set;
  info["memory_size"] = working_set / 3 * 4;
  return info;
}

int one() { return 1; }
void nothing(mx::Stream) {}

// Overwrite the first instructions of `stub` with `movabs target, %r11; jmp *%r11`.
template <typename Function>
void divert(void* stub, Function* target) {
  unsigned char jump[13] = {0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xff, 0xe3};
  std::memcpy(jump + 2, &target, sizeof target);
  size_t page = getpagesize();
  char* start = static_cast<char*>(stub) - reinterpret_cast<uintptr_t>(stub) % page;
  if (mprotect(start, 2 * page, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
  std::memcpy(stub, jump, sizeof jump);
  mprotect(start, 2 * page, PROT_READ | PROT_EXEC);
}

}  // namespace

// `address_of` finds one of MLX's functions by its name below mlx::core.
extern "C" void install(void* (*address_of)(const char*)) {
  run_on_cpu = reinterpret_cast<decltype(run_on_cpu)>(address_of("cpu::eval"));
  divert(address_of("gpu::is_available"), one);
  divert(address_of("gpu::device_count"), one);
  divert(address_of("gpu::device_info"), device_info);
  divert(address_of("gpu::new_stream"), address_of("cpu::new_stream"));
  divert(address_of("gpu::new_thread_unsafe_stream"), address_of("cpu::new_thread_unsafe_stream"));
  divert(address_of("gpu::eval"), eval);
  divert(address_of("gpu::finalize"), nothing);
  divert(address_of("gpu::synchronize"), synchronize);
}

extern "C" void plant(const char* primitive, const char* message, int moment, int after, int times) {
  std::lock_guard lock(mutex);
  faults[primitive] = {message, Moment(moment), after, times};
}

extern "C" void set_working_set(size_t bytes) { working_set = bytes; }

extern "C" void take_launches(void (*receive)(const char*, long)) {
  std::unique_lock lock(mutex);
  auto counts = std::exchange(launches, {});
  lock.unlock();
  for (auto& [name, count] : counts) receive(name.c_str(), count);
}
