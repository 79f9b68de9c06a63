#include "agent/rescue_watch.h"

#include <system_error>

#include "node/rescue.h"
#include "store/url.h"

namespace shardkeep {

// An object store charges for each look.
RescueWatch::RescueWatch(std::shared_ptr<Store> store, const std::string& run)
    : store_(std::move(store)), between_looks_(is_url(run) ? 2 : 0.5) {}

void RescueWatch::look(std::vector<SlotView> views) {
  if (busy_ || Clock::now() - began_ < between_looks_) return;
  began_ = Clock::now();
  busy_ = true;
  try {
    std::thread([self = shared_from_this(), views = std::move(views)] {
      ignore_errors([&] { join_rescues(*self->store_, views); });
      self->busy_ = false;
    }).detach();
  } catch (const std::system_error&) {
    busy_ = false;
  }
}

}  // namespace shardkeep
