// `signature_in_python` in rgkernels/ops/signatures.py, several times as fast. It serves tensors on
// any device.
#pragma once

#include <iterator>

#include "common/tensor_binding.h"

namespace rg::signatures {

// Classes and methods of torch, which are held for good.
inline py::handle tensor_type, parameter_type, storage_of, offset_of, bytes_of, is_negated;

inline py::object call(py::handle method, py::handle self) {
  auto result = py::reinterpret_steal<py::object>(PyObject_CallOneArg(method.ptr(), self.ptr()));
  if (!result) throw py::error_already_set();
  return result;
}

class Signature {
 public:
  // False if `object` has no signature.
  bool add(py::handle object, bool may_be_negated) {
    if (object.is_none()) return append({-1});
    const py::handle type = py::type::handle_of(object);
    if (!type.is(tensor_type) && !type.is(parameter_type)) return false;
    if (may_be_negated && call(is_negated, object).ptr() == Py_True) return false;
    dlpack::Tensor tensor;
    if (dlpack::exchange->describe(object.ptr(), &tensor)) {  // it is sparse, nested or on "meta"
      PyErr_Clear();
      return false;
    }
    const auto offset = call(offset_of, object).cast<int64_t>();
    const auto bytes = call(bytes_of, call(storage_of, object)).cast<int64_t>();
    const int64_t address = reinterpret_cast<int64_t>(tensor.data) + tensor.byte_offset;
    if (address == offset * (tensor.bits / 8)) return false;  // autograd's zeros have no memory
    bool fits = append({tensor.ndim, tensor.kind, tensor.bits, tensor.device_type,
                        tensor.device_index, offset, bytes});
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      fits &= append({tensor.shape[dim], tensor.strides[dim]});
    }
    return fits;
  }

  py::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_), size_ * sizeof *words_};
  }

 private:
  bool append(std::initializer_list<int64_t> words) {
    if (size_ + words.size() > std::size(words_)) return false;
    for (const int64_t word : words) words_[size_++] = word;
    return true;
  }

  int64_t words_[256];
  size_t size_ = 0;
};

// It runs for each parameter at each step, so it does without pybind11's dispatcher.
inline PyObject* signature_of(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
  try {
    Signature signature;
    // Only the first two, a parameter and its gradient, come from outside.
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!signature.add(tensors[i], i < 2)) Py_RETURN_NONE;
    }
    return signature.bytes().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

inline void define(py::module_& module) {
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release(); };
  tensor_type = keep(torch.attr("Tensor"));
  parameter_type = keep(torch.attr("nn").attr("Parameter"));
  storage_of = keep(tensor_type.attr("untyped_storage"));
  offset_of = keep(tensor_type.attr("storage_offset"));
  is_negated = keep(tensor_type.attr("is_neg"));
  bytes_of = keep(torch.attr("UntypedStorage").attr("nbytes"));
  static PyMethodDef functions[] = {
      {"signature_of", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature_of)),
       METH_FASTCALL},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw py::error_already_set();
}

}  // namespace rg::signatures
