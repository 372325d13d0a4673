#include "binding/operands.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace py = pybind11;

namespace fused_norm::binding {
namespace {

// Merges the groups and the leading dimensions into two levels, the inner first.
std::pair<Level, Level> merge_leading(const Tensor& tensor, int leading_dims, Level groups) {
  Level levels[2];
  if (groups.count > 1) levels[0] = groups;
  Level* level = levels;
  for (int i = leading_dims - 1; i >= 0; --i) {
    if (tensor.shape[i] == 1) continue;
    if (level->count > 1 && tensor.strides[i] != level->count * level->stride && ++level == levels + 2)
      refuse(tensor.name, "has more than two leading strides");
    if (level->count == 1) level->stride = tensor.strides[i];
    level->count *= tensor.shape[i];
  }
  return {levels[0], levels[1]};
}

bool rows_are_apart(Level near, Level far, int64_t width) {
  if (far.count > 1 && far.stride < near.stride) std::swap(near, far);
  return (near.count == 1 || near.stride >= width) &&
         (far.count == 1 || far.stride >= (near.count - 1) * near.stride + width);
}

bool coincide(const Rows& a, const Rows& b) {
  return a.data == b.data && a.dtype == b.dtype && a.stride == b.stride && a.jump == b.jump &&
         a.inner_rows == b.inner_rows;
}

}  // namespace

Tensors::Tensors(py::handle dict, bool is_written) : is_written(is_written), dict_(dict) {
  if (!PyDict_Check(dict.ptr())) refuse("the tensors", "are not in a dict");
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value);) {
    if (value == Py_None) continue;
    Py_ssize_t length;
    const char* name = PyUnicode_AsUTF8AndSize(key, &length);
    if (!name) throw py::error_already_set();
    entries_.at(count_++) = {name, static_cast<size_t>(length), key, value};
  }
}

py::handle Tensors::replace(const Entry& entry, const py::object& tensor) {
  if (PyDict_SetItem(dict_.ptr(), entry.key, tensor.ptr()) != 0) throw py::error_already_set();
  return tensor;
}

void Tensors::require_all_taken() const {
  if (count_ > 0) refuse(entries_[0].name, is_written ? "is not a result of this call" : "is not read by this call");
}

Operands::Operands(Tensors& from, std::string_view name, py::handle normalized_shape, py::handle group_size) {
  first_object_ = from.take(name).value;
  if (!first_object_) refuse(name, "is missing");
  read_tensor(first_object_, name, first_);
  PyObject* const shape = normalized_shape.ptr();
  const bool is_sequence = PyTuple_Check(shape) || PyList_Check(shape);  // or else one size
  const Py_ssize_t dims = is_sequence ? PySequence_Fast_GET_SIZE(shape) : 1;
  if (dims < 1 || dims > first_.ndim) refuse(name, "does not end in normalized_shape");
  row_dims_ = static_cast<int>(dims);
  leading_dims_ = first_.ndim - row_dims_;
  int64_t width = 1;
  for (int i = leading_dims_; i < first_.ndim; ++i) {
    PyObject* const size = is_sequence ? PySequence_Fast_GET_ITEM(shape, i - leading_dims_) : shape;
    if (PyNumber_AsSsize_t(size, nullptr) != first_.shape[i]) {
      PyErr_Clear();
      refuse(name, "does not end in normalized_shape");
    }
    width *= std::min<int64_t>(first_.shape[i], kMaxWidth + 1);
    if (width < 1 || width > kMaxWidth) refuse(name, "has a width outside 1 to 2**23");
  }
  width_ = static_cast<int>(width);
  if (!group_size.is_none()) split_into_groups(group_size);
  rows_ = groups_;
  for (int i = 0; i < leading_dims_; ++i) rows_ *= first_.shape[i];
  first_rows_ = to_rows(first_, from.is_written, nullptr, false);
}

void Operands::split_into_groups(py::handle group_size) {
  const Py_ssize_t size = PyNumber_AsSsize_t(group_size.ptr(), nullptr);
  if (size < 1 || row_dims_ != 1 || width_ % size != 0) {
    PyErr_Clear();
    refuse("group_size", "does not divide a one-dimensional normalized_shape");
  }
  groups_ = static_cast<int>(width_ / size);
  width_ = static_cast<int>(size);
}

void Operands::read(py::handle object, std::string_view name, Tensor& tensor) const {
  read_tensor(object, name, tensor);
  if (tensor.device != first_.device) refuse(name, "is on another device");
}

template <typename Allocate>
void Operands::read_or_allocate(Tensors& from, const Entry& entry, Tensor& tensor, Allocate allocate) const {
  const bool is_new = from.is_written && is_dtype(entry.value);
  read(is_new ? from.replace(entry, allocate(entry.value)) : entry.value, entry.view(), tensor);
}

// Tensors that interleave, as q and k do in a fused qkv, are apart if their runs take different parts of a common
// period. Any other pair whose ranges meet may overlap; the caller then decides exactly, and passes copies.
bool Operands::may_overlap(const Span& a, const Span& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  const int64_t period = std::gcd(a.period, b.period);
  if (period == 0) return true;
  const int64_t lag = ((b.begin - a.begin) % period + period) % period;
  return lag < a.run || lag + b.run > period;
}

void Operands::claim(const Tensor& tensor, const Span& span, bool in_place) {
  if (reinterpret_cast<uintptr_t>(tensor.data) & (tensor.bytes(1) - 1))
    refuse(tensor.name, "is not aligned to its element size");
  int overlaps = 0;
  for (size_t i = 0; i < span_count_; ++i)
    overlaps += (span.is_written || spans_[i].is_written) && may_overlap(span, spans_[i]);
  if (overlaps > int{in_place}) refuse(tensor.name, "may overlap another operand");
  spans_.at(span_count_++) = span;
}

// Returns the number of elements.
int64_t Operands::claim_contiguous(const Tensor& tensor, bool is_written) {
  const int64_t count = tensor.contiguous_elements();
  if (count < 0) refuse(tensor.name, "is not contiguous");
  if (count == 0) return 0;
  if (!tensor.data) refuse(tensor.name, "has no storage");
  claim(tensor, {tensor.data, tensor.data + tensor.bytes(count), tensor.bytes(count), 0, is_written});
  return count;
}

Rows Operands::to_rows(const Tensor& tensor, bool is_written, const Rows* overwrites, bool may_be_fp8) {
  const DType dtype = float_dtype(tensor.element, tensor.name, may_be_fp8);
  if (rows_ == 0) return {nullptr, 0, 0, 0, dtype};
  return locate(tensor, {groups_, width_}, width_, is_written, overwrites, dtype);
}

// Claims the memory of a tensor that is not empty, whose rows have `width` elements.
Rows Operands::locate(const Tensor& tensor, Level groups, int width, bool is_written, const Rows* overwrites,
                      DType dtype) {
  const int leading_dims = tensor.ndim - row_dims_;
  if (!tensor.data) refuse(tensor.name, "has no storage");
  if (tensor.contiguous_elements(leading_dims) < 0) refuse(tensor.name, "has rows that are not contiguous");
  const auto [inner, outer] = merge_leading(tensor, leading_dims, groups);
  if (inner.stride < 0 || outer.stride < 0) refuse(tensor.name, "has a negative stride");
  if (is_written && !rows_are_apart(inner, outer, width)) refuse(tensor.name, "has rows that may overlap");

  Rows rows{tensor.data, tensor.bytes(inner.stride), 0, 0, dtype};
  if (outer.count > 1) {
    if (rows_ > UINT32_MAX) refuse(tensor.name, "has two leading strides and 2**32 rows or more");
    rows.inner_rows = static_cast<uint32_t>(inner.count);
    rows.jump = tensor.bytes(outer.stride) - inner.count * rows.stride;
  }
  int64_t extent = width, run = width, period = 0;
  for (const Level& level : {inner, outer}) {
    extent += (level.count - 1) * level.stride;
    if (level.stride == run)
      run *= level.count;
    else
      period = std::gcd(period, level.stride);
  }
  const Span span{tensor.data, tensor.data + tensor.bytes(extent), tensor.bytes(run), tensor.bytes(period), is_written};
  claim(tensor, span, overwrites && coincide(rows, *overwrites));
  return rows;
}

Rows Operands::rows(Tensors& from, const Entry& entry, const Rows* overwrites, bool may_be_fp8) {
  Tensor tensor;
  read_or_allocate(from, entry, tensor, [&](py::handle dtype) { return empty_like(first_object_, first_, dtype); });
  if (!std::equal(tensor.shape, tensor.shape + tensor.ndim, first_.shape, first_.shape + first_.ndim))
    refuse(tensor.name, "has the wrong shape");
  return to_rows(tensor, from.is_written, overwrites, may_be_fp8);
}

// The dimensions along which a parameter varies must be all the leading ones, or else one run that is the same for the
// whole call. The groups count as the last leading dimension, and dimensions of size 1 do not count.
Varies Operands::how_it_varies(const Tensor& tensor, bool is_scalar, bool may_vary_by_row) {
  int64_t rows_each = is_scalar ? groups_ : 1, count = is_scalar ? 1 : groups_;
  bool run_has_ended = false;
  for (int i = leading_dims_ - 1; i >= 0; --i) {
    const int64_t size = tensor.ndim == row_dims_ ? 1 : tensor.shape[i];
    if (size != 1) {
      if (run_has_ended) refuse(tensor.name, "varies along more than one run of dimensions");
      count *= size;
    } else if (count == 1) {
      rows_each *= first_.shape[i];
    } else if (first_.shape[i] != 1) {
      run_has_ended = true;
    }
  }
  if (count == 1) return Varies::kNever;
  if (count == rows_ && may_vary_by_row) return Varies::kByRow;
  if (std::max({rows_, rows_each, count}) > INT32_MAX) refuse(tensor.name, "has sets for 2**31 rows or more");
  const Sets sets{static_cast<uint32_t>(std::max<int64_t>(rows_each, 1)), static_cast<uint32_t>(count)};
  if (sets_.count > 1 && (sets.count != sets_.count || sets.rows_each != sets_.rows_each))
    refuse(tensor.name, "varies along other dimensions than another parameter does");
  sets_ = sets;
  return Varies::kBySet;
}

Parameter Operands::to_parameter(const Tensor& tensor, bool is_written, ParameterRules rules) {
  const DType dtype = float_dtype(tensor.element, tensor.name);
  const int leading_dims = tensor.ndim - row_dims_;
  if (leading_dims != 0 && leading_dims != leading_dims_)
    refuse(tensor.name, "has the rank of neither normalized_shape nor the input");
  const int64_t *row = tensor.shape + leading_dims, *end = tensor.shape + tensor.ndim;
  const bool is_scalar = rules.may_be_scalar && std::all_of(row, end, [](int64_t size) { return size == 1; });
  if (!is_scalar && !std::equal(row, end, first_.shape + leading_dims_))
    refuse(tensor.name, "does not end in normalized_shape");
  for (int i = 0; i < leading_dims; ++i)
    if (tensor.shape[i] != 1 && tensor.shape[i] != first_.shape[i])
      refuse(tensor.name, "has a leading size that is neither the input's nor 1");
  if (std::find(tensor.shape, row, 0) != row) return {};  // then the input has no rows either

  const Varies varies =
      leading_dims == 0 && groups_ == 1 ? Varies::kNever : how_it_varies(tensor, is_scalar, rules.may_vary_by_row);
  if (varies == Varies::kNever) {
    claim_contiguous(tensor, is_written);
    return {{tensor.data, 0, 0, 0, dtype}, varies, is_scalar};
  }
  if (is_written && tensor.contiguous_elements() < 0) refuse(tensor.name, "is not contiguous");
  const Rows rows = is_scalar ? locate(tensor, {}, 1, is_written, nullptr, dtype)
                              : locate(tensor, {groups_, width_}, width_, is_written, nullptr, dtype);
  if (varies == Varies::kBySet && rows.inner_rows) refuse(tensor.name, "has sets under more than one stride");
  return {rows, varies, is_scalar};
}

std::pair<Parameter, Parameter> Operands::parameter(Tensors& from, std::string_view name, Tensors& results,
                                                    std::string_view gradient_name, ParameterRules rules) {
  Tensor value, gradient;
  const bool has_value = read(from, name, value);
  const Parameter parameter = has_value ? to_parameter(value, false, rules) : Parameter{};
  const Entry entry = results.take(gradient_name);
  if (!entry.value) return {parameter, {}};
  const int64_t* shape = has_value ? value.shape : first_.shape + leading_dims_;
  const int ndim = has_value ? value.ndim : row_dims_;
  read_or_allocate(results, entry, gradient,
                   [&](py::handle dtype) { return new_empty(first_object_, device(), shape, ndim, dtype); });
  if (!std::equal(gradient.shape, gradient.shape + gradient.ndim, shape, shape + ndim))
    refuse(gradient_name, "does not have its parameter's shape");
  return {parameter, to_parameter(gradient, true, rules)};
}

void* Operands::array(Tensors& from, const Entry& entry, Element element, const int64_t* shape, int ndim) {
  Tensor tensor;
  read_or_allocate(from, entry, tensor,
                   [&](py::handle dtype) { return new_empty(first_object_, device(), shape, ndim, dtype); });
  if (tensor.element != element) refuse(tensor.name, "has the wrong dtype");
  const int64_t count = std::accumulate(shape, shape + ndim, int64_t{1}, std::multiplies());
  if (claim_contiguous(tensor, from.is_written) != count) refuse(tensor.name, "has the wrong size");
  return tensor.data;
}

float* Operands::per_row(Tensors& from, const Entry& entry) {
  int64_t shape[kMaxDims];
  for (int i = 0; i < first_.ndim; ++i) shape[i] = i < leading_dims_ ? first_.shape[i] : 1;
  return static_cast<float*>(array(from, entry, Element::kFloat32, shape, first_.ndim));
}

std::pair<char*, uint32_t> Operands::columns(Tensors& from, std::string_view name, int64_t count) {
  Tensor tensor;
  if (!read(from, name, tensor) || rows_ == 0) return {};
  if (tensor.element != Element::kFloat32) refuse(name, "has the wrong dtype");
  if (tensor.ndim != 2 || tensor.shape[0] != rows_ || tensor.shape[1] != count) refuse(name, "has the wrong shape");
  if (!tensor.data) refuse(name, "has no storage");
  const int64_t stride = tensor.strides[1];
  if (tensor.strides[0] != 1 || stride < rows_ || stride > UINT32_MAX) refuse(name, "is not laid out by column");
  const int64_t bytes = tensor.bytes((count - 1) * stride + rows_);
  claim(tensor, {tensor.data, tensor.data + bytes, bytes, 0, from.is_written});
  return {tensor.data, static_cast<uint32_t>(stride)};
}

int32_t* Operands::host_flag(Tensors& from, std::string_view name) {
  const py::handle object = from.take(name).value;
  if (!object) return nullptr;
  Tensor tensor;
  read_tensor(object, name, tensor);
  if (tensor.element != Element::kInt32 || claim_contiguous(tensor, true) != 1 ||
      !object.attr("is_pinned")().cast<bool>())
    refuse(name, "is not one int32 in pinned memory");
  return reinterpret_cast<int32_t*>(tensor.data);
}

Workspace Operands::new_workspace(int64_t floats) {
  workspace_ = new_empty(first_object_, device(), &floats, 1, {});
  Tensor tensor;
  read_tensor(workspace_, "workspace", tensor);
  if (tensor.device != first_.device || tensor.element != Element::kFloat32 ||
      reinterpret_cast<uintptr_t>(tensor.data) % 16 || claim_contiguous(tensor, true) < floats)
    refuse("workspace", "is not as many floats as were asked for, on the device and aligned to 16 bytes");
  return {reinterpret_cast<float*>(tensor.data), floats};
}

}  // namespace fused_norm::binding
