// Turns the tensors of one call into checked pointers. Every check that fails throws a Refusal.
#pragma once
#include <array>

#include "binding/tensor.h"

namespace fused_norm::binding {

constexpr size_t kMaxTensors = 32;  // in one call

// Tensors by name, from a dict in which None counts as absent. In a dict of results, a dtype asks for a new tensor.
class Tensors {
 public:
  struct Entry {
    const char* name;
    size_t length;
    PyObject *key, *value;  // borrowed from the dict

    std::string_view view() const { return {name, length}; }
  };

  Tensors(pybind11::handle dict, bool is_written);

  // Returns the entry, which then counts as taken, or one with a null value.
  Entry take(std::string_view name) {
    for (size_t i = 0; i < count_; ++i) {
      if (entries_[i].view() != name) continue;
      const Entry entry = entries_[i];
      entries_[i] = entries_[--count_];
      return entry;
    }
    return {};
  }

  // Puts `tensor` in the dict in place of the entry's value.
  pybind11::handle replace(const Entry& entry, const pybind11::object& tensor);

  // A tensor that was not taken would be ignored, so it is refused.
  void require_all_taken() const;

  const bool is_written;

 private:
  pybind11::handle dict_;
  std::array<Entry, kMaxTensors> entries_;
  size_t count_ = 0;
};

// Rows that lie evenly apart. The stride counts elements.
struct Level {
  int64_t count = 1, stride = 0;
};

struct ParameterRules {
  bool may_be_scalar = false;
  bool may_vary_by_row = true;  // if not, a parameter with a row for each of the input's has a set for each
};

// Each method takes one tensor by name, returns null data if it is absent, and refuses it if it disagrees with the
// first. A result is allocated if it is given as a dtype, and must overlap nothing else. Most names are absent from
// most calls, so that test is inline.
class Operands {
  using Entry = Tensors::Entry;

 public:
  // The first tensor sets the device and the shape, which must end in `normalized_shape`. Unless `group_size` is None,
  // each group is described as a row of its own, while results keep the first tensor's shape.
  Operands(Tensors& from, std::string_view first, pybind11::handle normalized_shape, pybind11::handle group_size);

  int device() const { return first_.device; }
  int64_t row_count() const { return rows_; }
  int width() const { return width_; }
  const Rows& first() const { return first_rows_; }
  Sets sets() const { return sets_; }  // of the parameters that have been taken

  // The tensor may coincide exactly with `overwrites`.
  Rows rows(Tensors& from, std::string_view name, const Rows* overwrites = nullptr, bool may_be_fp8 = false) {
    const Entry entry = from.take(name);
    return entry.value ? rows(from, entry, overwrites, may_be_fp8) : Rows{};
  }
  Parameter parameter(Tensors& from, std::string_view name, ParameterRules rules = {}) {
    Tensor tensor;
    return read(from, name, tensor) ? to_parameter(tensor, false, rules) : Parameter{};
  }
  // The parameter and its gradient, which has its shape, or `normalized_shape` if the parameter is absent.
  std::pair<Parameter, Parameter> parameter(Tensors& from, std::string_view name, Tensors& results,
                                            std::string_view gradient, ParameterRules rules);
  // Contiguous elements of this shape, or of any other with as many.
  void* array(Tensors& from, std::string_view name, Element element, std::initializer_list<int64_t> shape) {
    const Entry entry = from.take(name);
    return entry.value ? array(from, entry, element, shape.begin(), static_cast<int>(shape.size())) : nullptr;
  }
  // A float for each row, in the first tensor's shape with the row's dimensions cut to 1.
  float* per_row(Tensors& from, std::string_view name) {
    const Entry entry = from.take(name);
    return entry.value ? per_row(from, entry) : nullptr;
  }
  // `count` floats for each row, in contiguous columns. Returns the data, and the floats from a column to the next.
  std::pair<char*, uint32_t> columns(Tensors& from, std::string_view name, int64_t count);
  // One int32 in pinned host memory, which a GPU can write and the host can read without waiting for it.
  int32_t* host_flag(Tensors& from, std::string_view name);
  // Lasts as long as this object.
  Workspace new_workspace(int64_t floats);

 private:
  // The memory of a tensor: from `begin` to `end`, within runs of `run` bytes that start at multiples of `period`
  // from `begin`. With one run, `period` is 0.
  struct Span {
    const char *begin, *end;
    int64_t run, period;
    bool is_written;
  };
  static bool may_overlap(const Span& a, const Span& b);

  // For a tensor that the binding never allocates. Returns false if it is absent.
  bool read(Tensors& from, std::string_view name, Tensor& tensor) const {
    const pybind11::handle object = from.take(name).value;
    if (object) read(object, name, tensor);
    return bool(object);
  }
  void read(pybind11::handle object, std::string_view name, Tensor& tensor) const;
  template <typename Allocate>
  void read_or_allocate(Tensors& from, const Entry& entry, Tensor& tensor, Allocate allocate) const;
  Rows rows(Tensors& from, const Entry& entry, const Rows* overwrites, bool may_be_fp8);
  float* per_row(Tensors& from, const Entry& entry);
  void* array(Tensors& from, const Entry& entry, Element element, const int64_t* shape, int ndim);
  Rows to_rows(const Tensor& tensor, bool is_written, const Rows* overwrites, bool may_be_fp8);
  Rows locate(const Tensor& tensor, Level groups, int width, bool is_written, const Rows* overwrites, DType dtype);
  Parameter to_parameter(const Tensor& tensor, bool is_written, ParameterRules rules);
  Varies how_it_varies(const Tensor& tensor, bool is_scalar, bool may_vary_by_row);
  void split_into_groups(pybind11::handle group_size);
  void claim(const Tensor& tensor, const Span& span, bool in_place = false);
  int64_t claim_contiguous(const Tensor& tensor, bool is_written);

  pybind11::handle first_object_;
  pybind11::object workspace_;
  Tensor first_;
  Rows first_rows_;
  int leading_dims_, row_dims_, width_, groups_ = 1;
  int64_t rows_;
  Sets sets_;
  std::array<Span, kMaxTensors> spans_;
  size_t span_count_ = 0;
};

}  // namespace fused_norm::binding
