// The module `fused_norm._C`. Its calls are described in fused_norm/_C.pyi.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cfloat>
#include <optional>

#include "binding/operands.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace py = pybind11;

namespace fused_norm::binding {
namespace {

// The leading fields of `fused_norm._config.Config`. Its `Options` end before the last.
enum ConfigField { kShape, kSubtractMean, kEps, kZeroCentered, kRoundBeforeWeight, kPersistent, kDropoutP };

constexpr int64_t kElementsWorthUnlocking = 1 << 14;

py::handle item(const py::tuple& tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

bool flag(py::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw py::error_already_set();
  return truth;
}

double non_negative(py::handle value, const char* name) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number >= 0) return number;
  PyErr_Clear();
  refuse(name, "is not a number of at least 0");
}

void require_sizes(const py::tuple& tensors, size_t count, const py::tuple& config) {
  if (tensors.size() != count) refuse("operands", "has the wrong length");
  if (config.size() < kDropoutP) refuse("config", "is too short");
}

Dropout read_dropout(const uint64_t* seed, const py::tuple& config) {
  const double p = config.size() > kDropoutP ? non_negative(item(config, kDropoutP), "dropout_p") : 0;
  if (p >= 1) refuse("dropout_p", "is not below 1");
  if ((p > 0) != (seed != nullptr)) refuse("seed", "must come with dropout and only then");
  return {seed, static_cast<uint32_t>(std::min(p * 65536 + 0.5, 65535.0)), static_cast<float>(1 / (1 - p))};
}

// Both calls begin (first, weight, bias, statistics, seed).
void read_problem(Operands& operands, const py::tuple& tensors, const py::tuple& config, Access statistics,
                  Problem& problem) {
  problem.rows = operands.row_count();
  problem.width = operands.width();
  problem.norm = flag(item(config, kSubtractMean)) ? Norm::kLayer : Norm::kRms;
  const py::handle persistent = item(config, kPersistent);
  if (!persistent.is_none()) {
    if (!PyBool_Check(persistent.ptr())) refuse("persistent", "is not True, False or None");
    problem.schedule = flag(persistent) ? Schedule::kPersistent : Schedule::kNonPersistent;
  }
  problem.zero_centered = flag(item(config, kZeroCentered));
  problem.weight = operands.vector(item(tensors, 1), "weight", Access::kRead);
  problem.bias = operands.vector(item(tensors, 2), "bias", Access::kRead);
  const bool has_mean = problem.norm == Norm::kLayer;
  problem.rstd = operands.floats(item(tensors, 3), "statistics", statistics, (1 + has_mean) * problem.rows);
  problem.mean = has_mean && problem.rstd ? problem.rstd + problem.rows : nullptr;
  problem.dropout = read_dropout(operands.seed(item(tensors, 4)), config);
}

template <typename Args>
int64_t run(const Args& args, Operands& operands, py::handle scratch, uintptr_t stream, int threads) {
  const Workspace workspace = operands.workspace(scratch);
  std::optional<py::gil_scoped_release> unlocked;  // any launch may block, if the GPU's queue is full
  if (operands.device() != kCpu || args.rows * args.width >= kElementsWorthUnlocking) unlocked.emplace();
  if (operands.device() == kCpu) return cpu::run(args, workspace, std::max(threads, 1));
  return cuda::run(args, workspace, operands.device(), stream);
}

int64_t forward(const py::tuple& tensors, const py::tuple& config, py::handle workspace, uintptr_t stream,
                int threads) {
  require_sizes(tensors, 10, config);
  Operands operands(item(tensors, 0), "input", item(config, kShape));
  ForwardArgs args{};
  read_problem(operands, tensors, config, Access::kWrite, args);
  args.input = operands.first();
  args.residual = operands.rows(item(tensors, 5), "residual", Access::kRead);
  args.given_scale = operands.floats(item(tensors, 6), "scale", Access::kRead, 1);
  args.output = operands.rows(item(tensors, 7), "output", Access::kWrite, &args.input, true);
  args.residual_out = operands.rows(item(tensors, 8), "residual_out", Access::kWrite, &args.residual);
  args.row_scales = operands.floats(item(tensors, 9), "row_scales", Access::kWrite, args.rows);
  args.eps = item(config, kEps).is_none() ? FLT_EPSILON : static_cast<float>(non_negative(item(config, kEps), "eps"));
  args.round_before_weight = flag(item(config, kRoundBeforeWeight));
  if (args.rows == 0) return 0;

  if (!args.output.data) refuse("output", "is missing");
  if ((args.residual.data || args.dropout.seed) && !args.residual_out.data) refuse("residual_out", "is missing");
  const bool fp8 = args.output.dtype == DType::kFloat8;
  if ((args.given_scale != nullptr) + (args.row_scales != nullptr) != fp8)
    refuse("output", "needs one kind of scale if it is FP8, and none otherwise");
  if (fp8 && (args.round_before_weight || args.dropout.seed))
    refuse("output", "is FP8, which rounds once and keeps all");
  return run(args, operands, workspace, stream, threads);
}

int64_t backward(const py::tuple& tensors, const py::tuple& config, py::handle workspace, uintptr_t stream,
                 int threads) {
  require_sizes(tensors, 12, config);
  Operands operands(item(tensors, 0), "grad_output", item(config, kShape));
  BackwardArgs args{};
  read_problem(operands, tensors, config, Access::kRead, args);
  args.grad_output = operands.first();
  args.grad_residual_out = operands.rows(item(tensors, 5), "grad_residual_out", Access::kRead);
  args.from_output = !item(tensors, 7).is_none();
  if (item(tensors, 6).is_none() != args.from_output) refuse("backward", "needs either the input or the output");
  args.saved = operands.rows(item(tensors, args.from_output ? 7 : 6), "the saved tensor", Access::kRead);
  args.grad_input = operands.rows(item(tensors, 8), "grad_input", Access::kWrite);
  args.grad_residual = operands.rows(item(tensors, 9), "grad_residual", Access::kWrite);
  args.grad_weight = operands.vector(item(tensors, 10), "grad_weight", Access::kWrite);
  args.grad_bias = operands.vector(item(tensors, 11), "grad_bias", Access::kWrite);
  if (args.rows && !args.rstd) refuse("statistics", "is missing");
  if (!args.from_output) args.bias = {};
  return run(args, operands, workspace, stream, threads);
}

py::list cpu_instruction_sets() {
  py::list names;
  for (const std::string& name : cpu::instruction_sets()) names.append(name);
  return names;
}

PyObject* refusal_type = nullptr;

// Calls kEntry without pybind11's dispatch, which would be a twentieth of a small call.
template <auto kEntry>
PyObject* enter(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 5 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[1]))
    refuse("the call", "is not (operands, config, workspace, stream, threads)");
  const auto tuple = py::reinterpret_borrow<py::tuple>;
  const auto stream = reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(arguments[3]));
  const auto threads = static_cast<int>(PyLong_AsLong(arguments[4]));
  if (PyErr_Occurred()) return nullptr;
  return PyLong_FromLongLong(kEntry(tuple(arguments[0]), tuple(arguments[1]), arguments[2], stream, threads));
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const Refusal& refusal) {
  return PyErr_Format(refusal_type, "%s", refusal.what());
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

template <auto kEntry>
PyMethodDef entry(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter<kEntry>)), METH_FASTCALL, nullptr};
}

py::dict get_tuning() {
  py::dict values;
  for (const auto& [name, value] : cuda::tuning_values()) values[name.c_str()] = value;
  return values;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  refusal_type = py::register_local_exception<Refusal>(module, "Refusal", PyExc_ValueError).ptr();
  module.attr("MAX_WIDTH") = kMaxWidth;
  static PyMethodDef entries[] = {entry<forward>("forward"), entry<backward>("backward"), {}};
  if (PyModule_AddFunctions(module.ptr(), entries) != 0) throw py::error_already_set();
  module.def("cpu_instruction_set", cpu::instruction_set);
  module.def("cpu_instruction_sets", cpu_instruction_sets);
  module.def("set_cpu_instruction_set", cpu::set_instruction_set);
  module.def("cuda_build", cuda::describe_build);
  module.def("cuda_obstacle", cuda::unavailable_reason);
  module.def("get_tuning", get_tuning);
  module.def("set_tuning", cuda::set_tuning);
}

}  // namespace fused_norm::binding
