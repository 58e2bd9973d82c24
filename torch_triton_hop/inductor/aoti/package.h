// What the launches in an AOTInductor package call. It is pasted into the package's source, and needs only the driver
// and AOTInductor's stable C interface. Nothing here is shared between two packages in one process.
#ifndef TRITON_HOP_PACKAGE_H
#define TRITON_HOP_PACKAGE_H
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <initializer_list>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {
namespace triton_hop {
#include "driver.h"

using torch::aot_inductor::RAIIAtenTensorHandle;
using Integers = std::initializer_list<int64_t>;

[[noreturn]] inline void fail(const std::string& message) { throw std::runtime_error(message); }

inline std::string listed(const int64_t* values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; i++) text += (i ? ", " : "") + std::to_string(values[i]);
  return "[" + text + "]";
}

inline std::string listed(Integers values) { return listed(values.begin(), values.size()); }

// ---- Inputs ----

inline int64_t address_of(AtenTensorHandle tensor) {
  void* address;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &address));
  return reinterpret_cast<int64_t>(address);
}

inline void check_input(AtenTensorHandle tensor, int position, const char* kind, int32_t dtype, int32_t device_type,
                        Integers sizes, Integers strides) {
  int32_t its_dtype, its_device_type;
  int64_t rank, *its_sizes, *its_strides;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &its_dtype));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &its_device_type));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &its_sizes));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &its_strides));
  auto refuse = [&](const std::string& what) { fail("Input " + std::to_string(position) + " of the package " + what); };
  if (its_dtype != dtype || its_device_type != device_type || rank != int64_t(sizes.size()))
    refuse("is not " + std::string(kind) + ".");
  if (!std::equal(sizes.begin(), sizes.end(), its_sizes))
    refuse("has the shape " + listed(its_sizes, rank) + ", but must have " + listed(sizes) + ".");
  if (std::count(sizes.begin(), sizes.end(), 0)) return;
  for (int64_t i = 0; i < rank; i++)
    if (its_sizes[i] > 1 && its_strides[i] != strides.begin()[i])
      refuse("has the strides " + listed(its_strides, rank) + ", but must have " + listed(strides) + ".");
}

inline void check_stride(AtenTensorHandle tensor, int position, int64_t dimension, int64_t stride) {
  int64_t its_stride;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_stride(tensor, dimension, &its_stride));
  if (its_stride != stride)
    fail("Input " + std::to_string(position) + " of the package has the stride " + std::to_string(its_stride) +
         " in dimension " + std::to_string(dimension) + ", but must have " + std::to_string(stride) + ".");
}

// Where an input lies, in bytes.
struct Place {
  Place(AtenTensorHandle tensor, int64_t item, int group, bool is_written, bool needs_alignment)
      : start(address_of(tensor)), item(item), group(group), is_written(is_written) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    is_copied = needs_alignment && start % 16 != 0;
    end = std::count(sizes, sizes + rank, 0) ? start : start + extent(INT64_MAX);
  }

  // Of the dimensions whose steps are no multiples of `period`.
  int64_t extent(int64_t period) const {
    int64_t total = item;
    for (int64_t i = 0; i < rank; i++)
      if (strides[i] * item % period != 0) total += (sizes[i] - 1) * strides[i] * item;
    return total;
  }

  // Whether the two take turns along one of its dimensions, as keys and values do in the pages of one pool.
  bool alternates_with(const Place& other) const {
    return std::any_of(strides, strides + rank, [&](int64_t stride) {
      if (stride == 0) return false;
      int64_t period = stride * item, distance = ((other.start - start) % period + period) % period;
      return extent(period) <= distance && distance + other.extent(period) <= period;
    });
  }

  bool may_overlap(const Place& other) const {
    return std::max(start, other.start) < std::min(end, other.end) && !alternates_with(other) &&
           !other.alternates_with(*this);
  }

  int64_t start, end, item, rank, *sizes, *strides;
  int group;
  bool is_written, is_copied;
};

inline void check_apart(const std::vector<Place>& inputs) {
  for (size_t i = 0; i < inputs.size(); i++)
    for (size_t j = 0; inputs[i].is_written && j < inputs.size(); j++) {
      const Place &written = inputs[i], &other = inputs[j];
      if (i != j && (written.group != other.group || written.is_copied || other.is_copied) && written.may_overlap(other))
        fail("The package writes input " + std::to_string(i) + ", which overlaps input " + std::to_string(j) +
             ". Pass clones, or export with examples that share a storage and align both to 16 bytes.");
    }
}

// Inductor's kernels need aligned inputs, so they get a copy. AOTInductor's own would drop what is written to it.
class AlignedInput {
 public:
  AlignedInput(RAIIAtenTensorHandle& input, bool is_written) : is_written_(is_written) {
    if (address_of(input) % 16 == 0) return;
    AtenTensorHandle copy, alias;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone_preserve_strides(input, &copy));
    copy_ = RAIIAtenTensorHandle(copy);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(copy, &bytes_));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(copy, &alias));
    original_ = std::move(input);
    input = RAIIAtenTensorHandle(alias);
    previous_ = std::exchange(last(), this);
  }

  ~AlignedInput() {
    if (copy_.get() != nullptr) last() = previous_;
  }

  void write_back() const { update(original_, copy_); }

 private:
  friend class EagerAddress;

  // Those of this thread's run that have made a copy form a list.
  static AlignedInput*& last() {
    static thread_local AlignedInput* input = nullptr;
    return input;
  }

  void update(AtenTensorHandle target, AtenTensorHandle source) const {
    if (is_written_ && target != nullptr) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(target, source, 0));
  }

  RAIIAtenTensorHandle original_, copy_;
  AlignedInput* previous_ = nullptr;
  int64_t bytes_ = 0, borrowers_ = 0;
  bool is_written_;
};

// A tensor's address as eager has it. A kernel may step out of a view, also into another input, so until the end of
// the statement the callers' tensors are up to date, and not their copies.
class EagerAddress {
 public:
  explicit EagerAddress(AtenTensorHandle tensor) : address_(address_of(tensor)) {
    for (AlignedInput* each = AlignedInput::last(); each != nullptr; each = each->previous_) {
      if (each->borrowers_++ == 0) each->write_back();
      int64_t offset = address_ - address_of(each->copy_);
      if (0 <= offset && offset < each->bytes_) address_ = address_of(each->original_) + offset;
    }
  }

  ~EagerAddress() noexcept(false) {
    for (AlignedInput* each = AlignedInput::last(); each != nullptr; each = each->previous_)
      if (--each->borrowers_ == 0 && !std::uncaught_exceptions()) each->update(each->copy_, each->original_);
  }

  operator int64_t() const { return address_; }

 private:
  int64_t address_;
};

// ---- Numbers, converted as Triton's own launch does ----

template <class To, class From>
To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <class Integer>
bool fits(int64_t value) {
  return value == Integer(value);
}

inline uint16_t to_bfloat16(double value) { return same_bits<uint32_t>(float(value)) >> 16; }

inline uint16_t to_float16(double value) {
  uint16_t sign = same_bits<uint64_t>(value) >> 48 & 0x8000;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  if (std::fabs(value) >= 65520) fail(std::to_string(value) + " is too large for a float16 argument.");
  int exponent;
  std::frexp(value, &exponent);
  exponent = value == 0 ? -13 : std::max(exponent, -13);  // that of the subnormals
  return sign | (((exponent + 13) << 10) + int(std::nearbyint(std::ldexp(std::fabs(value), 11 - exponent))));
}

// ---- Launches ----

enum { MAX_DEVICES = 64, DEFAULT_SHARED_BYTES = 48 * 1024 };
enum { DYNAMIC_SHARED_BYTES = 8, PREFER_SHARED = 1 };

struct Binary {
  const char *cubin, *entry, *architecture;
  Settings settings;
  std::atomic<void*> functions[MAX_DEVICES];
  const char* const* others;  // null, or what to try in turn if the cubin is not for this GPU, and then null
};

// One launch. While it lives, a context of the device is current: a new thread has none.
class Launch {
 public:
  Launch(const char* subject, int device, void* stream) : subject_(subject), device_(device), stream_(stream) {
    static std::atomic<void*> contexts[MAX_DEVICES];
    if (device < 0 || device >= MAX_DEVICES) refuse("there is no device " + std::to_string(device));
    void* context = contexts[device];
    if (context == nullptr) contexts[device] = context = retain_context();
    check(driver.cuCtxGetCurrent(&previous_), "cuCtxGetCurrent");
    if (previous_ == context || is_in_context_of(device))
      previous_ = nullptr;
    else
      check(driver.cuCtxSetCurrent(context), "cuCtxSetCurrent");
  }

  ~Launch() noexcept(false) {
    int status = previous_ == nullptr ? 0 : driver.cuCtxSetCurrent(previous_);
    if (!std::uncaught_exceptions()) check(status, "cuCtxSetCurrent");
  }

  [[noreturn]] void refuse(const std::string& why) const {
    fail("Cannot launch " + std::string(subject_) + ": " + why);
  }

  template <class Integer>
  Integer narrow(int64_t value) const {
    if (!fits<Integer>(value))
      refuse(std::to_string(value) + " does not fit in " + std::to_string(8 * sizeof(Integer)) + " bits.");
    return Integer(value);
  }

  TensorMap map(CachedMap& cached, const MapFormat& format, const MapKey& key) const {
    TensorMap map;
    if (recall_map(&map, &cached, &key)) return map;
    if (const char* fault = descriptor_fault(&format, &key)) refuse("in a TMA descriptor, " + std::string(fault) + ".");
    check(encode_map(&map, &cached, &format, &key), "cuTensorMapEncodeTiled");
    return map;
  }

  template <class... Parameters>
  void run(Binary& binary, const int64_t (&grid)[3], const Parameters&... parameters) const {
    int64_t scratch = 0, profiler_scratch = 0;
    RAIIAtenTensorHandle memory;  // torch reuses it only for work that is later in the stream
    if (binary.settings.scratch_bytes) scratch = address_of(memory = allocate_scratch(binary.settings, grid));
    const void* addresses[] = {&parameters..., &scratch, &profiler_scratch};
    void* function = binary.functions[device_];
    if (function == nullptr) binary.functions[device_] = function = load(binary);
    unsigned x = narrow<int32_t>(grid[0] * binary.settings.cluster_size);
    unsigned y = narrow<int32_t>(grid[1]), z = narrow<int32_t>(grid[2]);
    check(submit(function, &binary.settings, x, y, z, stream_, const_cast<void**>(addresses)), "cuLaunchKernelEx");
  }

 private:
  void check(int status, const char* call) const {
    if (status == 0) return;
    refuse(std::string(call) + " failed with " + status_name(status) + " (" + std::to_string(status) + ").");
  }

  void* retain_context() const {
    static std::mutex binding;
    std::lock_guard<std::mutex> lock(binding);
    if (driver.version == 0) {
      if (!bind_driver("libcuda.so.1")) refuse("the CUDA driver does not load: " + std::string(dlerror()));
      check(driver.cuDriverGetVersion(&driver.version), "cuDriverGetVersion");
    }
    int device;
    void* context;
    check(driver.cuDeviceGet(&device, device_), "cuDeviceGet");
    check(driver.cuDevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
    return context;
  }

  void* load(const Binary& binary) const {
    void *module, *function;
    std::string loading = "cuModuleLoadData, of a binary for " + std::string(binary.architecture) + ",";
    int status = driver.cuModuleLoadData(&module, binary.cubin);
    for (auto other = binary.others; status != 0 && other != nullptr && *other != nullptr; other++)
      status = driver.cuModuleLoadData(&module, *other);
    check(status, loading.c_str());
    check(driver.cuModuleGetFunction(&function, module, binary.entry), "cuModuleGetFunction");
    if (int bytes = binary.settings.shared_bytes; bytes > DEFAULT_SHARED_BYTES) {
      check(driver.cuFuncSetCacheConfig(function, PREFER_SHARED), "cuFuncSetCacheConfig");
      check(driver.cuFuncSetAttribute(function, DYNAMIC_SHARED_BYTES, bytes), "cuFuncSetAttribute");
    }
    check(allow_cluster(function, &binary.settings), "cuFuncSetAttribute");
    return function;
  }

  RAIIAtenTensorHandle allocate_scratch(const Settings& settings, const int64_t (&grid)[3]) const {
    int64_t size = grid[0] * grid[1] * grid[2] * settings.cluster_size * settings.scratch_bytes, stride = 1;
    AtenTensorHandle memory;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                                         TRITON_HOP_DEVICE_TYPE(), device_, &memory));
    return RAIIAtenTensorHandle(memory);
  }

  const char* subject_;
  int device_;
  void *stream_, *previous_ = nullptr;
};

}  // namespace triton_hop
}  // namespace
#endif
