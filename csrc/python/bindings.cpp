// Only this folder sees Python. lightning_cudatime/_core.pyi describes the result.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>

#include "clocks/cuda_clock.h"
#include "clocks/host_clock.h"
#include "clocks/platform.h"
#include "marks/marker.h"
#include "marks/recorder.h"
#include "python/listener.h"
#include "python/shortcut.h"
#include "python/watch.h"

namespace py = pybind11;
using namespace py::literals;

namespace cudatime {
namespace {

Nanos steady_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

py::dict to_dict(const Times& times) {
  py::dict columns;
  for (const auto& [column, spent] : times) columns[py::int_(column)] = spent;
  return columns;
}

py::dict filled_bins(const Statistic& statistic) {
  py::dict bins;
  for (std::size_t bin = 0; bin < statistic.bins.size(); ++bin) {
    if (statistic.bins[bin] > 0) bins[py::int_(bin)] = statistic.bins[bin];
  }
  return bins;
}

std::map<Column, std::vector<std::optional<Nanos>>> sums_by_column(const TrailPart& part) {
  std::map<Column, std::vector<std::optional<Nanos>>> columns;
  for (std::size_t place = 0; place < part.blocks.size(); ++place) {
    for (const auto& [column, spent] : part.blocks[place].sum) {
      columns.try_emplace(column, part.blocks.size()).first->second[place] = spent;
    }
  }
  return columns;
}

// Five numbers a span, in one list: each save takes thousands, and a tuple each would cost more.
std::vector<Nanos> spans_of(const MarkedIteration& iteration) {
  std::vector<Nanos> numbers;
  for (const auto& [column, host, device] : iteration.spans) {
    numbers.insert(numbers.end(),
                   {static_cast<Nanos>(column), host.start, host.end, device.start, device.end});
  }
  return numbers;
}

py::list calls_of(const MarkedIteration& iteration) {
  py::list calls;
  for (const auto& [payer, phase, length] : iteration.calls) {
    calls.append(py::make_tuple(payer, phase, length));
  }
  return calls;
}

// What torch raises here is a failure of the clock, and must not reach the training loop.
std::shared_ptr<CudaClock> make_cuda_clock(int device, py::function current_stream,
                                           std::string library) {
  const auto stream = [current_stream = std::move(current_stream)] {
    try {
      return current_stream().cast<std::uintptr_t>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw ClockError("the current stream is not known: " +
                       py::repr(error.value()).cast<std::string>());
    }
  };
  return std::make_shared<CudaClock>(device, stream, std::move(library));
}

bool is_handling(PyObject* kind) {
  PyObject* handled[3];
  PyErr_GetExcInfo(&handled[0], &handled[1], &handled[2]);
  const bool is_that = handled[0] == kind;
  for (PyObject* part : handled) Py_XDECREF(part);
  return is_that;
}

void bind_clocks(py::module_& module) {
  py::register_exception<ClockError>(module, "ClockError", PyExc_RuntimeError);
  py::class_<Clock, std::shared_ptr<Clock>>(module, "Clock");
  py::class_<HostClock, Clock, std::shared_ptr<HostClock>>(module, "HostClock").def(py::init());
  py::class_<CudaClock, Clock, std::shared_ptr<CudaClock>>(module, "CudaClock")
      .def(py::init(&make_cuda_clock), "device"_a, "current_stream"_a,
           "library"_a = platform::kDriverLibrary)
      .def("pci_bus_id", &CudaClock::pci_bus_id);
}

void bind_statistics(py::module_& module) {
  module.attr("BINS") = kBins;
  module.attr("BIN_GROWTH") = kBinGrowth;
  module.attr("OPENING_ITERATIONS") = kOpeningIterations;
  py::class_<Statistic>(module, "Statistic")
      .def_readonly("count", &Statistic::count)
      .def_readonly("sum", &Statistic::sum)
      .def_readonly("min", &Statistic::min)
      .def_readonly("max", &Statistic::max)
      .def_property_readonly("bins", filled_bins);
  py::class_<Period>(module, "Period")
      .def_readonly("device", &Period::device)
      .def_readonly("host", &Period::host)
      .def_readonly("dropped", &Period::dropped)
      .def_readonly("calls", &Period::calls);
  py::class_<OutsideCalls>(module, "OutsideCalls")
      .def_readonly("before_first", &OutsideCalls::before_first)
      .def_readonly("later", &OutsideCalls::later);
  py::class_<Passage>(module, "Passage")
      .def_readonly("series", &Passage::series)
      .def_readonly("first", &Passage::first)
      .def_readonly("iterations", &Passage::iterations);
  py::class_<Row>(module, "Row")
      .def_readonly("series", &Row::series)
      .def_readonly("step", &Row::step)
      .def_readonly("count", &Row::count)
      .def_property_readonly("sum", [](const Row& row) { return to_dict(row.sum); });
}

void bind_digests(py::module_& module) {
  py::class_<HistoryRules>(module, "HistoryRules")
      .def(py::init<Column, double, Nanos, Nanos, std::int64_t>(), "loader_start"_a,
           "stall_factor"_a, "least_stall"_a, "recent_length"_a, "recent_count"_a);
  py::class_<LegSums>(module, "LegSums")
      .def_readonly("device", &LegSums::device)
      .def_readonly("squares", &LegSums::squares)
      .def_readonly("host", &LegSums::host)
      .def_readonly("exposed", &LegSums::exposed)
      .def_readonly("lead", &LegSums::lead);
  py::class_<Sums>(module, "Sums")
      .def_readonly("count", &Sums::count)
      .def_readonly("legs", &Sums::legs)
      .def_readonly("calls", &Sums::calls);
  py::class_<Stalls>(module, "Stalls")
      .def_readonly("sums", &Stalls::sums)
      .def_readonly("excess", &Stalls::excess)
      .def_readonly("longest", &Stalls::longest);
  py::class_<Digest>(module, "Digest")
      .def_readonly("usual", &Digest::usual)
      .def_readonly("stalls", &Digest::stalls);
}

void bind_trails(py::module_& module) {
  py::class_<Block>(module, "Block")
      .def_readonly("first", &Block::first)
      .def_readonly("step", &Block::step)
      .def_readonly("start", &Block::start)
      .def_readonly("count", &Block::count)
      .def_readonly("longest", &Block::longest)
      .def_property_readonly("sum", [](const Block& block) { return to_dict(block.sum); });
  py::class_<MarkedIteration>(module, "MarkedIteration")
      .def_readonly("index", &MarkedIteration::index)
      .def_readonly("step", &MarkedIteration::step)
      .def_readonly("start", &MarkedIteration::start)
      .def_readonly("lead", &MarkedIteration::lead)
      .def_property_readonly("spans", spans_of)
      .def_property_readonly("calls", calls_of);
  py::class_<TrailPart>(module, "TrailPart")
      .def_readonly("count", &TrailPart::count)
      .def_readonly("blocks", &TrailPart::blocks)
      .def_property_readonly("sums", sums_by_column)
      .def_readonly("iterations", &TrailPart::iterations)
      .def_readonly("kept", &TrailPart::kept);
}

// Results are copied before they become Python objects. Making those can start a garbage
// collection, which calls back into the recorder.
void bind_recorder(py::module_& module) {
  py::class_<Recorder> type(module, "Recorder");
  def_listener(type, "age", &Recorder::age);
  type.def(py::init([](std::shared_ptr<Clock> clock, std::size_t capacity,
                       const std::vector<Column>& parents, Recorder::HostTime now,
                       const HistoryRules& rules) {
             return std::make_unique<Recorder>(clock, capacity, parents, now ? now : steady_now,
                                               rules);
           }),
           "clock"_a.none(false), "capacity"_a, "parents"_a, "now"_a = py::none(),
           "rules"_a = HistoryRules{})
      .def("begin", &Recorder::begin)
      .def("mark", &Recorder::mark)
      .def("relabel", &Recorder::relabel)
      .def("fold", &Recorder::fold)
      .def("count", &Recorder::count)
      .def("set_step", &Recorder::set_step)
      .def("end_row", &Recorder::end_row)
      .def("end", &Recorder::end)
      .def("enter_region", &Recorder::enter_region)
      .def("leave_region", &Recorder::leave_region)
      .def("missed_regions", &Recorder::missed_regions)
      .def("call_listeners",
           [](const py::object& self, Payer payer) {
             return py::make_tuple(
                 listener<Recorder>(self, [payer](Recorder& it) { it.enter_call(payer); }),
                 listener<Recorder>(self, [payer](Recorder& it) { it.leave_call(payer); }));
           })
      .def("wait_for_driver",
           [](Recorder& recorder) {
             // No guard object: at its exit Python ends the thread here, which a destructor makes
             // fatal.
             PyThreadState* thread = PyEval_SaveThread();
             recorder.wait_for_driver();
             PyEval_RestoreThread(thread);
           })
      .def("read_finished_marks", &Recorder::read_finished_marks)
      .def("poll", &Recorder::poll)
      .def("pending", &Recorder::pending)
      .def("phase", &Recorder::phase)
      .def("last_boundary", &Recorder::last_boundary)
      .def("startup", &Recorder::startup)
      .def("close", &Recorder::close)
      .def("latest", [](Recorder& recorder,
                        const SeriesKey& series) { return to_dict(recorder.latest(series)); })
      .def("host_so_far", [](const Recorder& recorder) { return to_dict(recorder.host_so_far()); })
      .def("opening",
           [](Recorder& recorder, const SeriesKey& series) {
             const std::vector<Times> opening = recorder.ledger().series(series).opening;
             py::list iterations;
             for (const Times& times : opening) iterations.append(to_dict(times));
             return iterations;
           })
      .def("digest",
           [](Recorder& recorder, const SeriesKey& series, std::int64_t warm_up) {
             return recorder.ledger().series(series).history.whole(warm_up);
           })
      .def("recent_digest",
           [](Recorder& recorder, const SeriesKey& series, std::int64_t warm_up) {
             return recorder.ledger().series(series).history.recent(warm_up);
           })
      .def("steady_blocks",
           [](Recorder& recorder, const SeriesKey& series, std::size_t warm_up) {
             return recorder.ledger().series(series).steady_blocks(warm_up);
           })
      .def("trail", [](Recorder& recorder, const std::string& stage,
                       std::int64_t known) { return recorder.ledger().trail(stage).since(known); })
      .def("known_until",
           [](Recorder& recorder) { return recorder.ledger().progress().known_until(); })
      .def("passage_during",
           [](Recorder& recorder, Nanos start, Nanos end, Nanos margin) {
             return recorder.ledger().progress().during({start, end}, margin);
           })
      .def("cut_row",
           [](Recorder& recorder, const SeriesKey& series, std::int64_t step) {
             recorder.ledger().cut_row(recorder.ledger().series(series), step);
           })
      .def("take_periods", [](Recorder& recorder) { return recorder.ledger().take_periods(); })
      .def("outside_calls", [](Recorder& recorder) { return recorder.ledger().outside(); });
}

void bind_markers(py::module_& module) {
  py::class_<StepMarker> step(module, "StepMarker");
  def_listener(step, "start_forward", &StepMarker::start_forward);
  def_listener(step, "start_closure", &StepMarker::start_closure);
  def_listener(step, "start_backward", &StepMarker::start_backward);
  def_listener(step, "expect_update", &StepMarker::expect_update);
  def_listener(step, "start_update", &StepMarker::start_update);

  py::class_<Marker> loop(module, "Marker");
  loop.def(py::init<Recorder&, const std::vector<std::string>&>(), py::keep_alive<1, 2>())
      .def_property_readonly("step", &Marker::step)
      .def("enter_loop", &Marker::enter_loop, "stage"_a, "augments"_a)
      .def("finish_batch", &Marker::finish_batch);
  def_listener(loop, "leave_loop", &Marker::leave_loop);
  def_listener(loop, "abandon_loop", &Marker::abandon_loop);
  def_listener(loop, "end_iteration", &Marker::end_iteration);
  def_listener(loop, "start_loader", &Marker::start_loader);
  def_listener(loop, "start_loader_in_fetch", &Marker::start_loader_in_fetch);
  def_listener(loop, "start_broadcast", &Marker::start_broadcast);
  def_listener(loop, "start_fetch", &Marker::start_fetch);
  // Lightning stops the action in a `finally`, so the loader's end is still in flight.
  def_listener(loop, "stop_fetch",
               [](Marker& it) { it.stop_fetch(!is_handling(PyExc_StopIteration)); });
  def_listener(loop, "start_transfer", &Marker::start_transfer);
  def_listener(loop, "start_augment", &Marker::start_augment);
  def_listener(loop, "stop_transfer", &Marker::stop_transfer);
  def_listener(loop, "start_batch_hook", &Marker::start_batch_hook);
  def_listener(loop, "start_step", &Marker::start_step);
  def_listener(loop, "start_buffer_broadcast", &Marker::start_buffer_broadcast);
  def_listener(loop, "resume_step", &Marker::resume_step);
  def_listener(loop, "stop_step", &Marker::stop_step);
  def_listener(loop, "finish_training_batch",
               [](Marker& it) { return it.finish_batch(std::nullopt); });
  def_listener(loop, "take_batches", &Marker::take_batches);
}

}  // namespace
}  // namespace cudatime

PYBIND11_MODULE(_core, module) {
  cudatime::bind_clocks(module);
  cudatime::bind_statistics(module);
  cudatime::bind_digests(module);
  cudatime::bind_trails(module);
  cudatime::bind_recorder(module);
  cudatime::bind_markers(module);
  module.attr("Shortcut") = cudatime::owned(cudatime::new_shortcut_type());
  module.attr("Watch") = cudatime::owned(cudatime::new_watch_type());
}
