// What the binding hands to a backend. Every field has been checked; an absent tensor has a null `data`.
#pragma once
#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define FUSED_NORM_HOST_DEVICE __host__ __device__
#else
#define FUSED_NORM_HOST_DEVICE
#endif

namespace fused_norm {

constexpr int kMaxWidth = 1 << 23;
constexpr float kFloat8Max = 448;

// A call that the kernels cannot take as it stands. Nothing has been written when it is thrown.
struct Refusal : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat8 };
enum class Norm : uint8_t { kLayer, kRms };
enum class Schedule : uint8_t { kAuto, kPersistent, kNonPersistent };

FUSED_NORM_HOST_DEVICE constexpr int bits_of(DType dtype) {
  return dtype == DType::kFloat32 ? 32 : dtype == DType::kFloat8 ? 8 : 16;
}

// Rows of contiguous elements under two leading strides, so that heads cut from a fused qkv need no copy.
struct Rows {
  char* data;
  int64_t stride;       // bytes from a row to the next along the inner dimension
  int64_t jump;         // further bytes at each step of the outer dimension
  uint32_t inner_rows;  // the inner dimension's size, or 0 with one stride. With two, there are under 2**32 rows.
  DType dtype;

  FUSED_NORM_HOST_DEVICE char* at(int64_t row) const {
    char* start = data + row * stride;
    return inner_rows ? start + (static_cast<uint32_t>(row) / inner_rows) * jump : start;
  }
};

// One contiguous row: a parameter or its gradient.
struct Vector {
  char* data;
  DType dtype;
};

// See philox.h for the mask.
struct Dropout {
  const uint64_t* seed;  // null: no dropout
  uint32_t threshold;    // an element is dropped if its 16 random bits are below this
  float factor;          // 1 / (1 - p), where p is threshold / 2**16
};

// What forward and backward have in common.
struct Problem {
  int64_t rows;
  int width;
  Norm norm;
  Schedule schedule;
  bool zero_centered;
  Vector weight, bias;
  float* rstd;  // one per row: written by forward, unless null, and read by backward
  float* mean;  // likewise; null for RMSNorm
  Dropout dropout;
};

// With `residual_out`, the row that is normalized is round(dropout(input) + residual), where `residual` may be absent.
// `output` may be `input` and `residual_out` may be `residual`; nothing else that is written overlaps anything.
struct ForwardArgs : Problem {
  Rows input, residual, output, residual_out;
  const float* given_scale;  // FP8 output has exactly one of these two
  float* row_scales;
  float eps;
  bool round_before_weight;
};

// `grad_residual` is the gradient of the normalized row plus `grad_residual_out`; `grad_input` is the same through the
// dropout mask. Any of the four results may be absent.
struct BackwardArgs : Problem {
  Rows grad_output, grad_residual_out, saved, grad_input, grad_residual;
  Vector grad_weight, grad_bias;
  bool from_output;  // `saved` is forward's output, not the row it normalized; only then is `bias` present
  // With `from_output`, the CUDA kernel stores 1 here if a column fails `can_rebuild`, and else leaves it alone. It may
  // be null, and may point to pinned host memory.
  int32_t* rebuild_failed;
};

// Whether xhat = (y - bias) / weight is accurate enough for backward. `weight` includes the 1 of `zero_centered`.
FUSED_NORM_HOST_DEVICE inline bool can_rebuild(float weight, float bias, DType output) {
  const float smallest_normal = output == DType::kFloat16 ? 0x1p-14f : 0x1p-126f;
  return (bias < 0 ? -bias : bias) + smallest_normal <= 8 * (weight < 0 ? -weight : weight);
}

// Scratch memory on the tensors' device. A backend that needs more launches nothing and returns how much.
struct Workspace {
  float* data;
  int64_t floats;
};

}  // namespace fused_norm
