#include "binding/operands.h"

#include <algorithm>

namespace py = pybind11;

namespace fused_norm::binding {
namespace {

// The number of elements in the dimensions from `first_dim` on, or -1 if they are not contiguous.
int64_t contiguous_elements(const Tensor& tensor, int first_dim) {
  int64_t count = 1;
  for (int i = tensor.ndim - 1; i >= first_dim; --i) {
    if (tensor.shape[i] == 0) return 0;
    if (tensor.shape[i] != 1 && tensor.strides[i] != count) return -1;
    count *= tensor.shape[i];
  }
  return count;
}

struct Level {
  int64_t count = 1, stride = 0;
};

// Merges the leading dimensions into two levels, the inner first.
std::pair<Level, Level> merge_leading(const Tensor& tensor, int leading_dims, const char* name) {
  Level levels[2];
  Level* level = levels;
  for (int i = leading_dims - 1; i >= 0; --i) {
    if (tensor.shape[i] == 1) continue;
    if (level->count > 1 && tensor.strides[i] != level->count * level->stride && ++level == levels + 2)
      refuse(name, "has more than two leading strides");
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

void require_float(const Tensor& tensor, const char* name, bool may_be_fp8 = false) {
  if (tensor.is_int64 || (tensor.dtype == DType::kFloat8 && !may_be_fp8)) refuse(name, "is not fp16, bf16 or fp32");
}

}  // namespace

Operands::Operands(py::handle first, const char* name, py::handle normalized_shape) {
  read_tensor(first, name, first_);
  PyObject* const shape = normalized_shape.ptr();
  const bool is_sequence = PyTuple_Check(shape) || PyList_Check(shape);  // or else one size
  const Py_ssize_t dims = is_sequence ? PySequence_Fast_GET_SIZE(shape) : 1;
  if (dims < 1 || dims > first_.ndim) refuse(name, "does not end in normalized_shape");
  leading_dims_ = first_.ndim - static_cast<int>(dims);
  int64_t width = 1;
  for (int i = leading_dims_; i < first_.ndim; ++i) {
    PyObject* size = is_sequence ? PySequence_Fast_GET_ITEM(shape, i - leading_dims_) : shape;
    int overflow = 0;
    if (!PyLong_CheckExact(size) || PyLong_AsLongLongAndOverflow(size, &overflow) != first_.shape[i])
      refuse(name, "does not end in normalized_shape");
    width *= std::min<int64_t>(first_.shape[i], kMaxWidth + 1);
    if (width < 1 || width > kMaxWidth) refuse(name, "has a width outside 1 to 2**23");
  }
  width_ = static_cast<int>(width);
  rows_ = 1;
  for (int i = 0; i < leading_dims_; ++i) rows_ *= first_.shape[i];
  first_rows_ = to_rows(first_, name, Access::kRead, nullptr, false);
}

void Operands::read(py::handle object, const char* name, Tensor& tensor) const {
  read_tensor(object, name, tensor);
  if (tensor.device != first_.device) refuse(name, "is on another device");
}

// Judged by spans, so tensors that interleave are refused as well; the caller then passes copies.
void Operands::claim(const char* data, int64_t bytes, int alignment, const char* name, Access access, bool in_place) {
  if (bytes == 0) return;
  if (!data) refuse(name, "has no storage");
  if (reinterpret_cast<uintptr_t>(data) & (alignment - 1)) refuse(name, "is not aligned to its element size");
  int overlaps = 0;
  for (const Span* other = spans_; other != spans_ + span_count_; ++other)
    overlaps += (access == Access::kWrite || other->access == Access::kWrite) && data < other->end &&
                other->begin < data + bytes;
  if (overlaps > int{in_place}) refuse(name, "may overlap another operand");
  spans_[span_count_++] = {data, data + bytes, access};
}

int64_t Operands::claim_contiguous(const Tensor& tensor, int item_bytes, const char* name, Access access) {
  const int64_t count = contiguous_elements(tensor, 0);
  if (count < 0) refuse(name, "is not contiguous");
  claim(tensor.data, count * item_bytes, item_bytes, name, access);
  return count;
}

Rows Operands::to_rows(const Tensor& tensor, const char* name, Access access, const Rows* overwrites, bool may_be_fp8) {
  require_float(tensor, name, may_be_fp8);
  if (rows_ == 0) return {nullptr, 0, 0, 0, tensor.dtype};
  if (contiguous_elements(tensor, leading_dims_) < 0) refuse(name, "has rows that are not contiguous");
  const auto [inner, outer] = merge_leading(tensor, leading_dims_, name);
  if (inner.stride < 0 || outer.stride < 0) refuse(name, "has a negative stride");
  if (access == Access::kWrite && !rows_are_apart(inner, outer, width_)) refuse(name, "has rows that may overlap");

  const int item = size_of(tensor.dtype);
  Rows rows{tensor.data, inner.stride * item, 0, 0, tensor.dtype};
  if (outer.count > 1) {
    if (rows_ > UINT32_MAX) refuse(name, "has two leading strides and 2**32 rows or more");
    rows.inner_rows = static_cast<uint32_t>(inner.count);
    rows.jump = (outer.stride - inner.count * inner.stride) * item;
  }
  const int64_t extent = (inner.count - 1) * inner.stride + (outer.count - 1) * outer.stride + width_;
  claim(rows.data, extent * item, item, name, access, overwrites && coincide(rows, *overwrites));
  return rows;
}

Rows Operands::rows(py::handle object, const char* name, Access access, const Rows* overwrites, bool may_be_fp8) {
  if (object.is_none()) return {};
  Tensor tensor;
  read(object, name, tensor);
  if (!std::equal(tensor.shape, tensor.shape + tensor.ndim, first_.shape, first_.shape + first_.ndim))
    refuse(name, "has the wrong shape");
  return to_rows(tensor, name, access, overwrites, may_be_fp8);
}

Vector Operands::vector(py::handle object, const char* name, Access access) {
  if (object.is_none()) return {};
  Tensor tensor;
  read(object, name, tensor);
  require_float(tensor, name);
  if (!std::equal(tensor.shape, tensor.shape + tensor.ndim, first_.shape + leading_dims_, first_.shape + first_.ndim))
    refuse(name, "does not have normalized_shape");
  claim_contiguous(tensor, size_of(tensor.dtype), name, access);
  return {tensor.data, tensor.dtype};
}

float* Operands::floats(py::handle object, const char* name, Access access, int64_t count) {
  if (object.is_none()) return nullptr;
  Tensor tensor;
  read(object, name, tensor);
  if (tensor.is_int64 || tensor.dtype != DType::kFloat32) refuse(name, "is not fp32");
  if (claim_contiguous(tensor, sizeof(float), name, access) != count) refuse(name, "has the wrong size");
  return reinterpret_cast<float*>(tensor.data);
}

const uint64_t* Operands::seed(py::handle object) {
  if (object.is_none()) return nullptr;
  Tensor tensor;
  read(object, "seed", tensor);
  if (!tensor.is_int64 || claim_contiguous(tensor, 8, "seed", Access::kRead) != 1) refuse("seed", "is not one int64");
  return reinterpret_cast<const uint64_t*>(tensor.data);
}

Workspace Operands::workspace(py::handle object) {
  if (object.is_none()) return {};
  Tensor tensor;
  read(object, "workspace", tensor);
  if (tensor.is_int64 || tensor.dtype != DType::kFloat32 || reinterpret_cast<uintptr_t>(tensor.data) % 16)
    refuse("workspace", "is not fp32 and aligned to 16 bytes");
  return {reinterpret_cast<float*>(tensor.data), claim_contiguous(tensor, sizeof(float), "workspace", Access::kWrite)};
}

}  // namespace fused_norm::binding
