// The Python face of the engine. Arguments are raw addresses: fastmove.transfer, the only
// importer, keeps the memory behind them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <system_error>

#include "bare/bare.h"
#include "capture.h"
#include "copier.h"
#include "job.h"
#include "mapped_file.h"
#include "pages.h"
#include "pool.h"
#include "scan.h"
#include "uploader.h"

namespace py = pybind11;
using namespace fastmove;

namespace {

// Releases the GIL for a scope, and lets the same thread take it back for a moment.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { retake(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  template <class Call>
  void with_gil(Call call) {
    struct Release {
      PyThreadState*& state;
      ~Release() { state = PyEval_SaveThread(); }
    };
    retake();
    Release release{state_};
    or_sleep(call);
  }

 private:
  void retake() {
    or_sleep([&] { PyEval_RestoreThread(state_); });
  }

  // At exit Python ends a daemon thread that asks for the GIL by unwinding its stack, which would
  // abort the process in a destructor. Sleep instead, as Python 3.14 does.
  template <class Call>
  static void or_sleep(Call call) {
    try {
      call();
    } catch (const std::exception&) {
      throw;
    } catch (...) {
      for (;;) pause();
    }
  }

  PyThreadState* state_;
};

char* as_address(uintptr_t address) { return reinterpret_cast<char*>(address); }
uintptr_t as_integer(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// call(offset, address, size) writes all the bytes, or reads and returns how many there were.
class PythonStream final : public Medium {
 public:
  PythonStream(py::handle call, WithoutGil& gil) : call_(call), gil_(gil) {}
  bool is_sequential() const override { return true; }

  void write(uint64_t offset, const char* data, size_t size) override {
    gil_.with_gil([&] { call_(offset, as_integer(data), size); });
  }
  void read(uint64_t offset, char* data, size_t size) override {
    size_t count = 0;
    gil_.with_gil([&] { count = call_(offset, as_integer(data), size).cast<size_t>(); });
    if (count < size) throw EndOfData(offset + count);
  }

 private:
  py::handle call_;
  WithoutGil& gil_;
};

using Streams = std::map<int, uintptr_t>;

cuda::CallerStreams to_handles(const Streams& streams) {
  cuda::CallerStreams handles;
  for (auto [device, stream] : streams) {
    handles[device] = reinterpret_cast<cuda::StreamHandle>(stream);
  }
  return handles;
}

std::vector<Piece> to_pieces(const std::vector<uintptr_t>& addresses,
                             const std::vector<size_t>& sizes, const std::vector<int>& devices,
                             const std::vector<uint64_t>& offsets, uint64_t base) {
  size_t count = addresses.size();
  if (sizes.size() != count || devices.size() != count || offsets.size() != count) {
    throw std::invalid_argument("the columns of the pieces differ in length");
  }
  std::vector<Piece> pieces(count);
  for (size_t i = 0; i < count; i++) {
    pieces[i] = {as_address(addresses[i]), sizes[i], devices[i], base + offsets[i]};
  }
  return pieces;
}

std::unique_ptr<File> file_for(const std::vector<Piece>& pieces, int descriptor, bool writing,
                               bool uncached, const Options& options) {
  constexpr uint64_t kWorthwhileBytes = 16 << 20;
  auto file = std::make_unique<File>(descriptor);
  uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.size;
  auto would_win = [&] {
    return total >= kWorthwhileBytes && (uncached || !writing) && file->is_on_disk() &&
           (writing || !file->is_cached(pieces));
  };
  if (options.direct_io ? *options.direct_io : would_win()) file->try_direct();
  return file;
}

std::unique_ptr<Medium> files_for(const Job& job, const std::vector<int>& descriptors, bool writing,
                                  bool uncached, bool is_private) {
  if (descriptors.size() == 1) {
    auto file = file_for(job.pieces, descriptors[0], writing, uncached, job.options);
    if (!is_private || file->is_direct()) return file;
    auto mapped = MappedFile::attempt(descriptors[0], job.gaps.begin, job.gaps.end, job.options);
    if (!mapped) return file;
    return mapped;
  }
  std::vector<std::unique_ptr<File>> files;
  for (const std::vector<Piece>& own : Files::split(job.pieces, descriptors.size())) {
    files.push_back(file_for(own, descriptors[files.size()], writing, uncached, job.options));
  }
  return std::make_unique<Files>(std::move(files));
}

// fastmove/transfer/engine.py explains the arguments. A conversion is 3 * from + to.
std::vector<Check> move(bool writing, const std::vector<uintptr_t>& addresses,
                        const std::vector<size_t>& sizes, const std::vector<int>& devices,
                        const std::vector<uint64_t>& offsets, const Streams& streams,
                        py::handle medium, uint64_t base, std::optional<uint64_t> length,
                        uintptr_t gap_contents, int seal_distance, std::optional<Crc32> crc,
                        const Options& options, py::handle progress, bool uncached, bool is_private,
                        const std::vector<int>& conversions) {
  constexpr auto kPollInterval = std::chrono::milliseconds(50);
  constexpr uint64_t kReadThroughBytes = 8192;
  std::vector<int> descriptors;
  if (py::isinstance<py::int_>(medium)) descriptors = {medium.cast<int>()};
  if (py::isinstance<py::list>(medium)) descriptors = medium.cast<std::vector<int>>();
  auto on_heap = std::make_unique<Job>();  // `progress` may switch greenlets
  Job& job = *on_heap;
  job.pieces = to_pieces(addresses, sizes, devices, offsets, base);
  for (size_t i = 0; i < conversions.size(); i++) {
    job.pieces.at(i).conversion = {Precision(conversions[i] / 3), Precision(conversions[i] % 3)};
  }
  job.gaps = {length.has_value(),        base,
              base + length.value_or(0), medium.is_none() ? 0 : kReadThroughBytes,
              as_address(gap_contents),  seal_distance};
  job.streams = to_handles(streams);
  job.crc = crc.value_or(Crc32{});
  job.options = options;

  WithoutGil gil;
  // Not after every chunk: taking the GIL from a busy thread costs a whole switch interval.
  job.poll = [&, polled = std::chrono::steady_clock::now()](uint64_t done_bytes) mutable {
    if (std::chrono::steady_clock::now() - polled < kPollInterval) return;
    gil.with_gil([&] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (!progress.is_none()) progress(done_bytes);
    });
    polled = std::chrono::steady_clock::now();
  };
  std::unique_ptr<Medium> other;
  if (medium.is_none()) {
    other = std::make_unique<Memory>();
  } else if (!descriptors.empty()) {
    other = files_for(job, descriptors, writing, uncached, is_private);
  } else {
    other = std::make_unique<PythonStream>(medium, gil);
  }
  return writing ? write_pieces(job, *other) : read_pieces(job, *other);
}

// Fills a fresh bytes with a host storage's contents. The GIL is held from asking for the address
// to the end of the copy, so no other Python thread can move the storage in between.
void copy_out(py::handle storage, const py::bytes& fresh) {
  auto size = storage.attr("nbytes")().cast<Py_ssize_t>();
  char* address = as_address(storage.attr("data_ptr")().cast<uintptr_t>());
  if (size && !address) throw std::invalid_argument("a storage has a size but no memory");
  if (size != PyBytes_GET_SIZE(fresh.ptr())) {
    throw std::runtime_error("a storage was resized while it was being saved");
  }
  std::copy_n(address, size, PyBytes_AS_STRING(fresh.ptr()));
}

py::tuple new_bytes(size_t size, const Options& options) {
  auto bytes = py::reinterpret_steal<py::object>(
      PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!bytes) throw py::error_already_set();
  char* data = PyBytes_AS_STRING(bytes.ptr());
  if (options.huge_pages) advise_huge_pages(data, size);
  return py::make_tuple(bytes, as_integer(data));
}

uintptr_t address_of(py::handle buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0) {
    throw py::error_already_set();
  }
  uintptr_t address = as_integer(view.buf);
  PyBuffer_Release(&view);
  return address;
}

// Destroying a capture waits for its copy.
struct DeleteWithoutGil {
  void operator()(Capture* capture) const {
    WithoutGil gil;
    delete capture;
  }
};
using CaptureHolder = std::unique_ptr<Capture, DeleteWithoutGil>;

CaptureHolder start_capture(const std::vector<uintptr_t>& addresses,
                            const std::vector<size_t>& sizes, const std::vector<int>& devices,
                            const std::vector<uint64_t>& offsets, size_t size,
                            const Streams& streams, const Options& options, size_t deferred,
                            Mapping* into) {
  WithoutGil gil;
  return CaptureHolder(new Capture(to_pieces(addresses, sizes, devices, offsets, 0), size,
                                   to_handles(streams), options, deferred, into));
}

// The fields of a Scan, with its storages as four columns.
py::tuple scan(const py::bytes& pickle, bool is_legacy) {
  Scan found = scan_pickle(std::string_view(pickle), is_legacy);
  auto decode = [](std::string_view text) {
    auto size = static_cast<Py_ssize_t>(text.size());
    PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), size, "replace");
    if (!decoded) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(decoded);
  };
  std::map<std::string_view, py::object> names;
  auto shared = [&](std::string_view text) {
    py::object& name = names[text];
    return name ? name : name = decode(text);
  };
  py::list globals, types, keys, locations, counts, views;
  for (std::string_view name : found.globals) globals.append(decode(name));
  for (const ScannedStorage& storage : found.storages) {
    types.append(shared(storage.type));
    keys.append(decode(storage.key));
    locations.append(shared(storage.location));
    counts.append(storage.count);
  }
  for (const ScannedView& view : found.views) {
    views.append(py::make_tuple(shared(view.type), shared(view.dtype), view.size, view.stride,
                                view.offset, view.requires_grad));
  }
  return py::make_tuple(found.end, found.simple, found.only_calls_rebuild, globals, types, keys,
                        locations, counts, views, found.tensor_storages, found.tensor_views);
}

// A function that calls `hook` for an object of exactly one of the `types`, and else returns None.
// A pickler asks its persistent_id about every object, and nearly all are of no interest. It is not
// made by pybind11, whose dispatch costs as much as a call of Python.
py::object only_for(const py::tuple& types, const py::function& hook) {
  PyCFunction call = [](PyObject* self, PyObject* value) {
    PyObject* wanted = PyTuple_GET_ITEM(self, 0);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(wanted); i++) {
      if (PyTuple_GET_ITEM(wanted, i) == reinterpret_cast<PyObject*>(Py_TYPE(value))) {
        return PyObject_CallOneArg(PyTuple_GET_ITEM(self, 1), value);
      }
    }
    return Py_NewRef(Py_None);
  };
  static PyMethodDef definition{"only_for", call, METH_O, nullptr};
  PyObject* function = PyCFunction_New(&definition, py::make_tuple(types, hook).ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

// Exports memory as a buffer, and keeps its owner alive.
struct Span {
  uintptr_t address;
  size_t size;
  py::object owner;
};

// Gets fresh memory ready for being filled, and keeps its owner alive meanwhile.
struct Warming {
  Warming(uintptr_t address, size_t size, py::object memory, const Options& options)
      : owner(std::move(memory)) {
    if (options.huge_pages) advise_huge_pages(as_address(address), size);
    if (options.threads > 1) prefaulter.emplace(as_address(address), size);
  }
  py::object owner;
  std::optional<Prefaulter> prefaulter;
};

void translate_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const EndOfData& end) {
    py::set_error(PyExc_EOFError, py::int_(end.offset));
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("SOURCE_HASH") = FASTMOVE_SOURCE_HASH;
  module.attr("FILE_BITS") = Files::kFileBits;
  module.attr("PRECISIONS") = py::make_tuple("float32", "float16", "bfloat16");  // as in Precision
  py::register_local_exception_translator(translate_errors);

  py::class_<Options>(module, "Options")
      .def(py::init<size_t, size_t, bool, bool, std::optional<bool>>());
  py::class_<Crc32>(module, "Crc32").def(py::init([](uintptr_t update, uintptr_t combine) {
    return Crc32{reinterpret_cast<decltype(Crc32::update)>(update),
                 reinterpret_cast<decltype(Crc32::combine)>(combine)};
  }));
  py::class_<Span>(module, "Span", py::buffer_protocol())
      .def(py::init<uintptr_t, size_t, py::object>())
      .def_readonly("owner", &Span::owner)
      .def_buffer([](Span& span) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(span.address),
                               static_cast<py::ssize_t>(span.size));
      });
  py::class_<Warming>(module, "Warming").def(py::init<uintptr_t, size_t, py::object, Options>());
  py::class_<HeapWarming>(module, "HeapWarming").def(py::init<size_t>());
  py::class_<Lease>(module, "Lease")
      .def(py::init(&lease_pageable))
      .def_property_readonly("address", [](Lease& lease) { return as_integer(lease.data()); });
  py::class_<Mapping>(module, "Mapping")
      .def(py::init<int, size_t, const Options&>())
      .def_property_readonly("address",
                             [](Mapping& mapping) { return as_integer(mapping.data()); });
  py::class_<Capture, CaptureHolder>(module, "Capture")
      .def(py::init(&start_capture))
      .def_property_readonly("address", [](Capture& capture) { return as_integer(capture.data()); })
      .def("contiguous_from", &Capture::contiguous_from)
      .def("pass_to_children", &Capture::pass_to_children)
      .def("hold_back",
           [](Capture& capture, const Streams& streams) { capture.hold_back(to_handles(streams)); })
      .def(
          "upload",
          [](Capture& capture, const std::vector<uintptr_t>& addresses,
             const std::vector<size_t>& sizes, const std::vector<int>& devices,
             const std::vector<uint64_t>& offsets, const Streams& streams, const Options& options) {
            WithoutGil gil;
            capture.upload(to_pieces(addresses, sizes, devices, offsets, 0), to_handles(streams),
                           options);
          })
      .def("wait", &Capture::wait, py::call_guard<WithoutGil>());
  py::class_<Uploader>(module, "Uploader")
      .def(py::init<Options>())
      .def("push",
           [](Uploader& uploader, int device, uintptr_t stream, uintptr_t to, uintptr_t from,
              size_t size) {
             WithoutGil gil;
             uploader.push(device, reinterpret_cast<cuda::StreamHandle>(stream), as_address(to),
                           as_address(from), size);
           })
      .def("finish", &Uploader::finish, py::call_guard<WithoutGil>());

  py::module_ tensors = module.def_submodule("bare");
  bare::bind_reducing(tensors);
  bare::bind_allocating(tensors);

  module.def("move", &move);
  module.def("scan", &scan);
  module.def("only_for", &only_for);
  module.def("new_bytes", &new_bytes);
  module.def("copy_out", &copy_out);
  module.def("copy_to", [](uintptr_t address, const py::bytes& data) {
    std::string_view contents(data);
    contents.copy(as_address(address), contents.size());
  });
  module.def("address_of", &address_of);
  module.def("any_pinned", [](const std::vector<uintptr_t>& addresses) {
    return std::any_of(addresses.begin(), addresses.end(), [](uintptr_t address) {
      return address && cuda::may_be_pinned(as_address(address));
    });
  });
  module.def("driver_info", [] {
    const cuda::Driver& driver = cuda::probe_driver();
    return py::make_tuple(driver.problem, driver.version);
  });
  module.def("copy_counts", [] {
    CopyCounts counts = copy_counts();
    return py::make_tuple(counts.batches, counts.refused, counts.singles);
  });
  module.def("latest_refusal", &latest_refusal);
  module.def("empty_pool", &empty_pool, py::call_guard<WithoutGil>());
  module.def("pool_usage", [] {
    PoolUsage usage = pool_usage();
    return py::make_tuple(usage.pinned_bytes, usage.pinned_peak_bytes, usage.pageable_bytes);
  });
}
