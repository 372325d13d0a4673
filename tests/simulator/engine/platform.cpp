#include "platform.h"

#include <cxxabi.h>

#include <cstdlib>

#include "decoder.h"

namespace simulator {
namespace {

constexpr u32 kRegistersWithoutCubin = 32;

template <class Image>
const std::pair<const u32, Image>* newest(const std::map<u32, Image>& images, u32 limit) {
  const auto after = images.upper_bound(limit);
  return after == images.begin() ? nullptr : &*std::prev(after);
}

}  // namespace

LoadedKernel* Platform::load(Function& f, int ordinal) {
  if (const auto it = f.loaded.find(ordinal); it != f.loaded.end()) return &it->second;
  const Device& device = devices[ordinal];
  Binary& binary = *f.binary;
  if (!binary.fatbin) binary.fatbin = read_fatbin(binary.wrapper);

  const u32 limit = std::min(device.capability, device.max_ptx);
  const auto* ptx = newest(binary.fatbin->ptx, limit);
  if (!ptx) return nullptr;
  const auto [version, text] = *ptx;
  if (!binary.modules.contains(version)) binary.modules[version] = parse_module(text);
  if (!f.kernels.contains(version)) f.kernels[version] = decode(binary.modules[version], f.symbol);
  const Kernel& kernel = f.kernels[version];

  // A cubin of an older generation cannot run, so the driver would compile the PTX. It is still our best guess at
  // the register count.
  const auto* cubin = newest(binary.fatbin->cubins, limit);
  const bool cubin_runs = cubin && cubin->first / 10 == device.capability / 10;
  const auto registers = cubin ? read_register_count(cubin->second, f.symbol) : std::nullopt;
  return &(f.loaded[ordinal] = {
               .device = device,
               .kernel = &kernel,
               .ptx_version = version,
               .binary_version = cubin_runs ? cubin->first : device.capability,
               .registers = registers.value_or(kRegistersWithoutCubin),
               .dynamic_shared_limit = kDefaultSharedLimit - std::min(kDefaultSharedLimit, kernel.static_shared_bytes),
           });
}

Context Platform::context_of(const LaunchConfig& c) const {
  if (const auto it = green_contexts.find(c.stream); it != green_contexts.end()) return it->second;
  return {devices[c.device].sm_count, devices[c.device].cluster_limit};
}

Platform& platform() {
  static Platform& instance = *new Platform;  // never destroyed: other libraries call us while the process exits
  return instance;
}

int& current_device() {
  thread_local int ordinal = 0;
  return ordinal;
}

std::string demangle(const std::string& symbol) {
  char* name = symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr;
  const std::string result = name ? name : symbol;
  std::free(name);
  return result;
}

}  // namespace simulator
