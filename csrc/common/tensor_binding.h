// Reads a torch tensor's address, dtype and strides through DLPack's C exchange API. That is a
// versioned table of C functions, so no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "common/operands.h"

namespace rg {

namespace py = pybind11;

// As much of DLPack 1's binary interface as is used here.
namespace dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr uint8_t kBFloat = 4;

struct Tensor {
  char* data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // these belong to the Python object
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*describe)(void* object, Tensor*);  // if it does not return 0, it has set a Python error
};

inline const Exchange* exchange;

// Each module calls this as it loads.
inline void connect() {
  const py::object capsule =
      py::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
  exchange = capsule.cast<py::capsule>().get_pointer<Exchange>();
  while (exchange && exchange->major != kMajorVersion) exchange = exchange->older;
  if (!exchange || !exchange->describe) throw py::import_error("this torch lacks DLPack 1");
}

}  // namespace dlpack

// A tensor, with the sizes and strides of its first dimensions. None has a null address.
struct Tensor {
  static constexpr int kDims = 3;

  Array array;  // its dtype means nothing for a tensor of integers
  int64_t shape[kDims], strides[kDims];

  template <class T>
  T* data() const {
    return static_cast<T*>(array.data);
  }
};

inline Tensor read_tensor(py::handle object) {
  if (object.is_none()) return {};
  dlpack::Tensor read;
  if (dlpack::exchange->describe(object.ptr(), &read)) throw py::error_already_set();
  const DType half = read.kind == dlpack::kBFloat ? DType::kBFloat16 : DType::kFloat16;
  const DType dtype = read.bits == 64 ? DType::kFloat64 : read.bits == 32 ? DType::kFloat32 : half;
  Tensor tensor{{read.data + read.byte_offset, dtype}, {}, {}};
  for (int dim = 0; dim < std::min(read.ndim, Tensor::kDims); ++dim) {
    tensor.shape[dim] = read.shape[dim];
    tensor.strides[dim] = read.strides[dim];
  }
  return tensor;
}

// An attribute, by a name that is made once. It is never freed, since Python may end first.
class Field {
 public:
  Field(const char* name) : name_(PyUnicode_InternFromString(name)) {}

  py::object operator()(py::handle owner) const { return py::getattr(owner, name_); }
  Array array(py::handle owner) const { return read_tensor((*this)(owner)).array; }

 private:
  py::handle name_;
};

// Makes T a type of argument. pybind11 calls `read` before it lets go of the GIL.
template <class T, T (*read)(py::handle)>
struct Caster {
  PYBIND11_TYPE_CASTER(T, py::detail::const_name("object"));

  bool load(py::handle object, bool) {
    value = read(object);
    return true;
  }
};

}  // namespace rg

template <>
struct pybind11::detail::type_caster<rg::Tensor> : rg::Caster<rg::Tensor, rg::read_tensor> {};
