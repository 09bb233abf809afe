// The only file that sees Python. lightning_cudatime/_core.pyi describes the result.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>

#include "cuda_clock.h"
#include "host_clock.h"
#include "platform.h"
#include "recorder.h"

namespace py = pybind11;
using namespace py::literals;

namespace cudatime {
namespace {

Nanos steady_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Python gets {column: nanoseconds}, without the phases that were not seen.
py::dict to_dict(const std::array<Nanos, kColumns>& values, const std::bitset<kColumns>& seen) {
  py::dict columns;
  for (Column column = 0; column < kColumns; ++column) {
    if (seen[column]) columns[py::int_(column)] = values[column];
  }
  return columns;
}

py::dict to_dict(const Times& times) { return to_dict(times.spent, times.seen); }

void bind_clocks(py::module_& module) {
  py::register_exception<ClockError>(module, "ClockError", PyExc_RuntimeError);
  py::class_<Clock, std::shared_ptr<Clock>>(module, "Clock");
  py::class_<HostClock, Clock, std::shared_ptr<HostClock>>(module, "HostClock").def(py::init());
  py::class_<CudaClock, Clock, std::shared_ptr<CudaClock>>(module, "CudaClock")
      .def(py::init<int, CudaClock::CurrentStream, std::string>(), "device"_a,
           "current_stream"_a.none(false), "library"_a = platform::kDriverLibrary);
}

void bind_statistics(py::module_& module) {
  py::class_<Totals>(module, "Totals")
      .def_readonly("count", &Totals::count)
      .def_property_readonly("sum", [](const Totals& t) { return to_dict(t.sum, t.seen); })
      .def_property_readonly("min", [](const Totals& t) { return to_dict(t.min, t.seen); })
      .def_property_readonly("max", [](const Totals& t) { return to_dict(t.max, t.seen); });
  py::class_<Epoch>(module, "Epoch")
      .def_readonly("device", &Epoch::device)
      .def_readonly("host", &Epoch::host);
  py::class_<Row>(module, "Row")
      .def_readonly("series", &Row::series)
      .def_readonly("step", &Row::step)
      .def_readonly("device", &Row::device);
}

void bind_recorder(py::module_& module) {
  py::class_<Recorder>(module, "Recorder")
      .def(py::init([](std::shared_ptr<Clock> clock, std::size_t capacity, Recorder::HostTime now) {
             return std::make_unique<Recorder>(clock, capacity, now ? now : steady_now);
           }),
           "clock"_a.none(false), "capacity"_a, "now"_a = py::none())
      .def("begin", &Recorder::begin)
      .def("mark", &Recorder::mark)
      .def("count", &Recorder::count)
      .def("end_row", &Recorder::end_row)
      .def("end", &Recorder::end)
      .def("poll", &Recorder::poll)
      .def("pending", &Recorder::pending)
      .def("close", &Recorder::close)
      .def("latest",
           [](Recorder& recorder, const SeriesKey& series) {
             return to_dict(recorder.latest(series).value_or(Times{}));
           })
      .def("host_so_far", [](const Recorder& recorder) { return to_dict(recorder.host_so_far()); })
      .def("leads", [](const Recorder& recorder) { return to_dict(recorder.leads()); })
      .def("cut_row",
           [](Recorder& recorder, const SeriesKey& series, std::int64_t step) {
             recorder.ledger().cut_row(recorder.ledger().series(series), step);
           })
      .def("take_epoch", [](Recorder& recorder, const std::string& stage) {
        return recorder.ledger().take_epoch(stage);
      });
}

}  // namespace
}  // namespace cudatime

PYBIND11_MODULE(_core, module) {
  cudatime::bind_clocks(module);
  cudatime::bind_statistics(module);
  cudatime::bind_recorder(module);
}
