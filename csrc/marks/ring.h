#pragma once

#include <cstddef>
#include <vector>

namespace cudatime {

// A queue of fixed size whose items keep their slot, which names their event in the clock.
template <typename Item>
class Ring {
 public:
  // One slot more than the capacity, so that the slot popped last is never the next one pushed.
  explicit Ring(std::size_t capacity) : items_(capacity + 1) {}

  std::size_t slots() const { return items_.size(); }
  std::size_t size() const { return size_; }
  std::size_t room() const { return slots() - 1 - size_; }

  std::size_t front_slot() const { return front_; }
  std::size_t next_slot() const { return (front_ + size_) % slots(); }
  const Item& front() const { return items_[front_]; }

  void push(const Item& item) {
    items_[next_slot()] = item;
    ++size_;
  }

  void pop() {
    front_ = (front_ + 1) % slots();
    --size_;
  }

 private:
  std::vector<Item> items_;
  std::size_t front_ = 0;
  std::size_t size_ = 0;
};

}  // namespace cudatime
