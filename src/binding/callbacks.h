// The ways in which the core calls back into Python during an operation.
#pragma once

#include <cstring>

#include "binding/binding.h"
#include "load/load.h"
#include "save/planner.h"

namespace shardkeep::binding {

// A shardkeep.adapters.ProcessGroup, or one of its Channels.
class PythonGroup : public Group {
 public:
  PythonGroup(const nb::object& group, double timeout) : PythonGroup(group, group, timeout) {}
  // `object` takes the calls. It is `group` itself, or a channel among the same ranks.
  PythonGroup(nb::object object, nb::handle group, double timeout)
      : object_(std::move(object)),
        rank_(nb::cast<int>(group.attr("rank"))),
        size_(nb::cast<int>(group.attr("size"))),
        has_links_(size_ > 1 && nb::cast<bool>(group.attr("can_exchange"))),
        timeout_(timeout) {}
  ~PythonGroup() override {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }
  PythonGroup(const PythonGroup&) = delete;
  PythonGroup& operator=(const PythonGroup&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void sum(std::span<uint64_t> words, const std::string& phase) override {
    if (size_ == 1 || words.empty()) return;
    call_python(Fault::kTimeout, [&] {
      // A copy, because a collective that has timed out may still write to it.
      nb::bytearray buffer(words.data(), words.size_bytes());
      object_.attr("_phase") = phase;
      object_.attr("sum")(buffer, phase, timeout_);
      std::memcpy(words.data(), buffer.data(), words.size_bytes());
    });
  }

  bool has_links() const override { return has_links_; }

  void exchange(std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                const std::string& phase) override {
    if (sent.empty() && received.empty()) return;
    call_python(Fault::kTimeout, [&] {
      object_.attr("exchange")(views_of(sent), views_of(received), phase, timeout_);
    });
  }

  std::shared_ptr<Group> twin(const std::string& phase) override {
    require_links(*this, phase);
    return call_python(Fault::kTimeout, [&] {
      return std::make_shared<PythonGroup>(object_.attr("open_channel")(phase, timeout_), object_,
                                           timeout_);
    });
  }

  void sever() override {
    call_python(Fault::kTimeout, [&] { object_.attr("close")(); });
  }

 private:
  static nb::list views_of(std::span<const PeerBuffer> peer_buffers) {
    nb::list views;
    for (const auto& [peer, bytes] : peer_buffers) {
      PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()),
                                               std::ssize(bytes), PyBUF_WRITE);
      if (view == nullptr) throw nb::python_error();
      views.append(nb::make_tuple(peer, nb::steal(view)));
    }
    return views;
  }

  nb::object object_;
  int rank_;
  int size_;
  bool has_links_;
  double timeout_;
};

// The caller keeps the states that these callbacks return alive until the operation has ended.
inline StateSource source_from(nb::handle describe) {
  return [describe]() -> const State& {
    return *call_python(std::nullopt, [&] { return nb::cast<const State*>(describe()); });
  };
}

inline Receiver receiver_from(nb::handle request, nb::handle accept) {
  return {[request](const Checkpoint& checkpoint) {
            return call_python(std::nullopt, [&] {
              const nb::object asked = request(nb::cast(&checkpoint, nb::rv_policy::reference));
              const auto optional = nb::cast<std::vector<std::string>>(asked[3]);
              return Request{nb::cast<const State*>(asked[0]),
                             nb::cast<std::vector<std::string>>(asked[1]),
                             nb::cast<std::vector<Translation>>(asked[2]),
                             {optional.begin(), optional.end()},
                             nb::cast<std::optional<LiveModel>>(asked[4])};
            });
          },
          [accept](const Loaded& loaded) {
            call_python(std::nullopt, [&] { accept(loaded.values); });
          }};
}

inline Replace replace_if(bool overwrite) { return overwrite ? Replace::kYes : Replace::kNo; }

}  // namespace shardkeep::binding
