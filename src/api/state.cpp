#include "api/state.h"

#include <map>
#include <set>

#include "base/json.h"

namespace shardkeep::v1 {

// Entries that are alike in this share a LocalLayout in the core, which is what lets it see ties.
struct Layout {
  Kind kind = Kind::kTensor;
  Scope scope = Scope::kShared;
  DType dtype = DType::kUInt8;
  core::Dims shape;
  std::optional<core::Box> box;

  friend auto operator<=>(const Layout&, const Layout&) = default;
};

struct Added {
  std::string name;
  Layout layout;
  void* data = nullptr;
  std::string* json = nullptr;
};

namespace {

void check_name(const std::string& name) {
  const std::string parts = "/" + name + "/";
  if (parts.find("//") != std::string::npos || parts.find("/@") != std::string::npos ||
      valid_utf8(name) != name) {
    fail(Fault::kInvalid, "{} is no name: that is UTF-8, and no part is empty or starts with @",
         quote(name));
  }
}

uint32_t add_layout(core::State& state, const std::string& name, const Layout& layout) {
  const auto scope = layout.scope == Scope::kPerRank ? core::Scope::kPerRank : core::Scope::kShared;
  Spec spec{layout.kind, scope, {}, layout.shape};
  const core::Dims& local = layout.box ? layout.box->shape : layout.shape;
  try {
    spec.dtype = to_core(layout.dtype);
    check_shape(local);
  } catch (const core::Error& error) {
    fail(error.fault(), "{}: {}", quote(name), error.what());
  }
  const core::Dims strides = dense_strides(local, core::size_of(spec.dtype));
  const Sharding sharding = layout.box ? Sharding(ByHand{{*layout.box}}) : Whole{};
  return state.add_layout(name, std::move(spec), sharding, local, strides);
}

const std::string& text_to_save(const Added& value) {
  const std::string& text = *value.json;
  try {
    // The parser would skip a byte order mark, and stop at a NUL.
    if (text.starts_with("\xef") || text.find('\0') != std::string::npos)
      fail(Fault::kInvalid, "it has a byte order mark or a null character");
    parse_json(text, JsonDialect::kStrict);
  } catch (const std::exception& error) {
    fail(Fault::kInvalid, "{} is not JSON: {}", quote(value.name), printable(error.what()));
  }
  return text;
}

}  // namespace

int64_t size_of(DType dtype) {
  return guarded([&] { return core::size_of(to_core(dtype)); });
}

struct State::Impl {
  std::vector<Added> entries;
};

State::State() : impl_(std::make_unique<Impl>()) {}
State::~State() = default;
State::State(State&& other) noexcept = default;
State& State::operator=(State&& other) noexcept = default;

void State::add_tensor(std::string name, DType dtype, const Dims& shape, void* data, Scope scope) {
  impl_->entries.push_back(
      {std::move(name), {Kind::kTensor, scope, dtype, core::Dims(shape)}, data});
}

void State::add_shard(std::string name, DType dtype, const Dims& shape, const Box& box,
                      void* data) {
  impl_->entries.push_back({std::move(name),
                            {Kind::kTensor, Scope::kShared, dtype, core::Dims(shape), to_core(box)},
                            data});
}

void State::add_value(std::string name, std::string* json, Scope scope) {
  impl_->entries.push_back({std::move(name), {Kind::kValue, scope}, nullptr, json});
}

const core::State& Described::build(bool saving) {
  core::State& state = built_.emplace(rank_);
  std::map<Layout, uint32_t> layouts;
  for (const Added& added : given_.entries) {
    check_name(added.name);
    const auto [known, is_new] = layouts.try_emplace(added.layout);
    if (is_new) known->second = add_layout(state, added.name, added.layout);
    if (added.layout.kind == Kind::kTensor) {
      // Where an empty shard points says nothing of ties.
      const bool is_empty = state.layouts()[known->second].local_regions.empty();
      state.add_tensor(added.name, known->second, is_empty ? nullptr : added.data);
      continue;
    }
    if (added.json == nullptr) fail(Fault::kInvalid, "{} has a null pointer", quote(added.name));
    state.add_value({&added.name, 1}, known->second, saving ? text_to_save(added) : "");
  }
  state.finish();
  return state;
}

StateSource Described::source() {
  return [this]() -> const core::State& { return build(true); };
}

Receiver Described::receiver() {
  const auto request = [this](const core::Checkpoint& /*checkpoint*/) {
    std::set<std::string> keys;
    for (const Added& added : given_.entries) keys.emplace(top_level_key(added.name));
    return Request{&build(false), {keys.begin(), keys.end()}};
  };
  const auto accept = [this](const core::Loaded& loaded) {
    std::map<std::string_view, std::string*> places;
    for (const Added& added : given_.entries) {
      if (added.json != nullptr) places[added.name] = added.json;
    }
    for (const auto& [name, json] : loaded.values) *places.at(name) = json;
  };
  return {request, accept};
}

}  // namespace shardkeep::v1
