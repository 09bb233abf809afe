#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "clocks/clock.h"
#include "clocks/driver.h"
#include "clocks/time_axis.h"

namespace cudatime {

// A mark is a CUDA event on the current stream of one device. No other device is touched.
class CudaClock final : public Clock {
 public:
  using CurrentStream = std::function<std::uintptr_t()>;

  // Makes no driver call: `open` loads the library.
  CudaClock(int ordinal, CurrentStream current_stream, std::string library);
  ~CudaClock() override;

  void open(std::size_t slots) override;
  bool record(std::size_t slot, Nanos host) override;
  std::optional<Reading> read(std::size_t slot, Nanos host) override;
  void date_readings(Interval host) noexcept override;
  void check() const override;
  void wait_for_driver() noexcept override;
  void close() noexcept override;

  // By which NVML knows the card, whose indices need not be CUDA's.
  std::string pci_bus_id() const;

 private:
  bool usable() const;
  bool capturing(cuda::Stream stream) const;
  bool finished(cuda::Event event) const;
  Nanos elapsed(cuda::Event from, cuda::Event to) const;

  const int ordinal_;
  const CurrentStream current_stream_;
  const std::string library_;

  std::optional<cuda::Driver> driver_;
  std::mutex closing_;  // Keeps `close` and `wait_for_driver` apart.
  cuda::Failure late_failure_;
  long owner_process_ = 0;
  cuda::Device device_ = 0;
  cuda::Context context_ = nullptr;
  std::vector<cuda::Event> events_;

  cuda::Event last_read_ = nullptr;
  Nanos last_read_at_ = 0;

  TimeAxis axis_;
  bool next_is_pending_ = false;  // The mark after `last_read_`, when it was last queried
  std::optional<Nanos> seen_pending_at_;
  cuda::Stream idle_stream_ = nullptr;
  cuda::Event tie_event_ = nullptr;
  std::optional<std::size_t> tied_slot_;  // The unread mark that `tie_event_` was recorded with.
  std::optional<Nanos> tie_recorded_at_;
};

}  // namespace cudatime
