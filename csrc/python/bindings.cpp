// Only this folder sees Python. lightning_cudatime/_core.pyi describes the result.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>

#include "clocks/cuda_clock.h"
#include "clocks/host_clock.h"
#include "clocks/platform.h"
#include "marks/recorder.h"
#include "python/log_json.h"
#include "python/stacks.h"

namespace py = pybind11;
using namespace py::literals;

// Python gets these two as a dict by column, and as a tuple.
template <>
struct py::detail::type_caster<cudatime::Times> {
  static constexpr auto name = const_name("dict[int, int]");
  static handle cast(const cudatime::Times& times, return_value_policy, handle) {
    return py::cast(std::map(times.begin(), times.end())).release();
  }
};

template <>
struct py::detail::type_caster<cudatime::Statistic> {
  static constexpr auto name = const_name("tuple");
  static handle cast(const cudatime::Statistic& it, return_value_policy, handle) {
    return py::make_tuple(it.count, it.sum, it.min, it.max, it.bins).release();
  }
};

namespace cudatime {
namespace {

Nanos steady_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Not `gil_scoped_release`: at its exit Python ends a daemon thread that asks for the GIL, and a
// destructor would make that fatal.
template <typename Work>
auto without_gil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  std::optional<decltype(work())> result;
  std::exception_ptr error;
  try {
    result = work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
  return *std::move(result);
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
  py::class_<HistoryRules>(module, "HistoryRules")
      .def(py::init<Column, double, Nanos, Nanos, std::int64_t, Nanos, std::vector<Column>>(),
           "loader_start"_a, "stall_factor"_a, "least_stall"_a, "recent_length"_a, "recent_count"_a,
           "least_brief_stall"_a, "unjudged_at_opening"_a);
  py::class_<Totals>(module, "Totals")
      .def_readonly("device", &Totals::device)
      .def_readonly("host", &Totals::host)
      .def_readonly("dropped", &Totals::dropped);
  py::class_<Row>(module, "Row")
      .def_readonly("series", &Row::series)
      .def_readonly("step", &Row::step)
      .def_readonly("count", &Row::count)
      .def_readonly("sum", &Row::sum);
  py::class_<Passage>(module, "Passage")
      .def_readonly("series", &Passage::series)
      .def_readonly("first", &Passage::first)
      .def_readonly("iterations", &Passage::iterations);
  py::class_<PhaseSums>(module, "PhaseSums")
      .def_readonly("device", &PhaseSums::device)
      .def_readonly("squares", &PhaseSums::squares)
      .def_readonly("host", &PhaseSums::host)
      .def_readonly("exposed", &PhaseSums::exposed)
      .def_readonly("lead", &PhaseSums::lead);
  py::class_<Sums>(module, "Sums")
      .def_readonly("count", &Sums::count)
      .def_readonly("phases", &Sums::phases)
      .def_readonly("calls", &Sums::calls);
  py::class_<Stalls>(module, "Stalls")
      .def_readonly("sums", &Stalls::sums)
      .def_readonly("excess", &Stalls::excess)
      .def_readonly("longest", &Stalls::longest);
  py::class_<Digest>(module, "Digest")
      .def_readonly("usual", &Digest::usual)
      .def_readonly("stalls", &Digest::stalls)
      .def_readonly("brief_stalls", &Digest::brief_stalls)
      .def_readonly("opening_stalls", &Digest::opening_stalls)
      .def_readonly("openings", &Digest::openings)
      .def_readonly("sampled", &Digest::sampled);
  py::class_<Series>(module, "Series")
      .def_readonly("key", &Series::key)
      .def_readonly("run", &Series::run)
      .def_readonly("calls", &Series::calls)
      .def("opening_lengths", &Series::opening_lengths)
      .def("opening_sum", &Series::opening_sum)
      .def("sampled", &Series::sampled)
      .def("digest", [](const Series& it, int warm_up) { return it.history.whole(warm_up); })
      .def("recent_digest",
           [](const Series& it, int warm_up) { return it.history.recent(warm_up); })
      .def("steady_groups", &Series::steady_groups);
}

// The method with its argument, for what each iteration calls. Converting them takes longer.
template <void (Recorder::*method)(std::size_t)>
py::cpp_function bound(const py::object& owner, std::size_t argument) {
  return py::cpp_function(
      [owner, &it = owner.cast<Recorder&>(), argument] { (it.*method)(argument); });
}

// For `gc.callbacks`. It is native because Python drops what a callback raises, and Python code
// there could be the one that runs a signal's handler. A collection on any thread stops the loop.
//
// The length and the stack of each full collection go to `full_collections`, while that has room.
py::cpp_function collector_callback(const py::object& owner, Callee callee,
                                    py::list full_collections) {
  constexpr std::size_t kRoom = 4096;
  constexpr int kOldestGeneration = 2;
  return py::cpp_function([owner, &recorder = owner.cast<Recorder&>(), callee, full_collections,
                           process = platform::process_id(),
                           began = Nanos{0}](const std::string& phase, py::dict details) mutable {
    if (process != platform::process_id()) return;  // In a forked worker they would pile up unread.
    if (phase == "start") {
      recorder.enter_call(callee);
      began = recorder.age();
      return;
    }
    recorder.leave_call(callee);
    if (details["generation"].cast<int>() == kOldestGeneration && full_collections.size() < kRoom) {
      const py::handle caller = reinterpret_cast<PyObject*>(PyEval_GetFrame());
      full_collections.append(py::make_tuple(
          recorder.age() - began, stacks::from_frame(py::reinterpret_borrow<py::object>(caller))));
    }
  });
}

// Results are copied before they become Python objects. Making those can start a garbage
// collection, which calls back into the recorder.
void bind_recorder(py::module_& module) {
  py::class_<Recorder>(module, "Recorder")
      .def(py::init([](std::shared_ptr<Clock> clock, std::size_t capacity,
                       const std::vector<Column>& parents, Recorder::HostTime now,
                       const HistoryRules& rules) {
             return std::make_unique<Recorder>(clock, capacity, parents, now ? now : steady_now,
                                               rules);
           }),
           "clock"_a.none(false), "capacity"_a, "parents"_a, "now"_a = py::none(),
           "rules"_a = HistoryRules{})
      .def("begin", &Recorder::begin)
      .def("mark", &Recorder::mark)
      .def("bind_mark", bound<&Recorder::mark>)
      .def("relabel", &Recorder::relabel)
      .def("fold", &Recorder::fold)
      .def("count", &Recorder::count)
      .def("set_step", &Recorder::set_step)
      .def("step", &Recorder::step)
      .def("set_sampling", &Recorder::set_sampling)
      .def("set_tracing", &Recorder::set_tracing)
      .def("end_row", &Recorder::end_row)
      .def("end", &Recorder::end)
      .def("enter_region", &Recorder::enter_region)
      .def("leave_region", &Recorder::leave_region)
      .def("missed_regions", &Recorder::missed_regions)
      .def("bind_enter_call", bound<&Recorder::enter_call>)
      .def("bind_leave_call", bound<&Recorder::leave_call>)
      .def("bind_collections", &collector_callback)
      .def("wait_for_driver",
           [](Recorder& it) { without_gil([&] { return it.wait_for_driver(), true; }); })
      .def("read_finished_marks", &Recorder::read_finished_marks)
      .def("poll", &Recorder::poll)
      .def("pending", &Recorder::pending)
      .def("phase", &Recorder::phase)
      .def("whereabouts", &Recorder::whereabouts)
      .def("last_boundary", &Recorder::last_boundary)
      .def("age", &Recorder::age)
      .def("startup", &Recorder::startup)
      .def("close", &Recorder::close)
      .def("latest", &Recorder::latest)
      .def("host_so_far", &Recorder::host_so_far)
      .def("copy_series", [](Recorder& it) { return it.statistics().copy_series(); })
      .def("outside_calls", [](Recorder& it) { return it.statistics().outside_calls(); })
      .def("take_epoch",
           [](Recorder& it, const std::string& stage) { return it.statistics().take_epoch(stage); })
      .def("cut_row",
           [](Recorder& it, const SeriesKey& series, std::int64_t step) {
             it.statistics().cut_row(it.statistics().series(series), step);
           })
      .def("known_until", [](Recorder& it) { return it.statistics().progress().known_until(); })
      .def("passage_during",
           [](Recorder& it, Nanos start, Nanos end, Nanos margin) {
             return it.statistics().progress().during({start, end}, margin);
           })
      .def("log_since", [](Recorder& it, const std::string& stage, std::int64_t known) {
        const LogPart part = it.statistics().log(stage).since(known);
        return without_gil([&] {
          return std::tuple(part.count, json::blocks(part.blocks),
                            json::iterations(part.iterations), part.kept);
        });
      });
}

void bind_stacks(py::module_& module) {
  module.def("stack_from", &stacks::from_frame);
  module.def("thread_stacks", &stacks::of_threads);
  module.def("start_sampling", &stacks::Sampling::start);
}

}  // namespace
}  // namespace cudatime

PYBIND11_MODULE(_core, module) {
  cudatime::bind_clocks(module);
  cudatime::bind_statistics(module);
  cudatime::bind_recorder(module);
  cudatime::bind_stacks(module);
}
