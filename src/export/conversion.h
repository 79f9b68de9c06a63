// What a format's writer is asked to do in a conversion.
#pragma once

#include "base/log.h"
#include "catalog/checkpoint.h"
#include "engine/file_rendezvous.h"

namespace shardkeep {

struct Conversion {
  const Checkpoint* source = nullptr;  // Its catalog holds only what is to be written.
  std::shared_ptr<Store> store;
  std::string path;
  std::optional<DType> dtype;  // For the floating-point tensors.
  Replace replace = Replace::kNo;
  IoOptions io;
  Log log;
  std::function<void(int64_t bytes)> announce;  // Told how much will be written.
  std::string config;                           // A config.json, or its folder.
  std::optional<int64_t> max_shard_size;        // For Hugging Face's format.
  int tp = 1;                                   // These three are for Megatron's.
  int pp = 1;
  int ep = 1;
  std::vector<int64_t> stage_layers;  // How many layers each stage has. If empty, all have as many.
  // The processes that share the work. `io` is attached to it.
  std::shared_ptr<FileRendezvous> rendezvous = std::make_shared<FileRendezvous>();
  // All else that has shaped `source`. A conversion is resumed only under the same recipe.
  std::string recipe;

  // The result does not own the sources.
  std::shared_ptr<const Sources> sources() const {
    return {std::shared_ptr<void>(), &source->sources};
  }

  // A single number is never narrowed: an optimizer's step would be wrong, and stop counting.
  DType dtype_of(const Spec& spec) const {
    if (!dtype || spec.kind != Kind::kTensor || !is_float(spec.dtype) || spec.keeps_dtype)
      return spec.dtype;
    return spec.shape.empty() && narrows(spec.dtype, *dtype) ? spec.dtype : *dtype;
  }

  // For a format that holds the weights with which a model computes.
  DType weight_dtype_of(const Spec& spec) const {
    if (!is_float(spec.dtype) || spec.keeps_dtype) return spec.dtype;
    return dtype.value_or(spec.training_dtype.value_or(spec.dtype));
  }

  Spec spec_of(Spec spec) const {
    spec.dtype = dtype_of(spec);
    if (dtype) spec.training_dtype.reset();
    return spec;
  }

  // Fails, for a format that needs a model. `others` are the keys that do have tensors, if known.
  [[noreturn]] void refuse_lack_of_weights(std::span<const std::string> others = {}) const;
  // Fails with `text`, or only warns if `risk` is allowed.
  void require_allowed(Risk risk, const std::string& text) const;
  // Fails with `text`, and says how to leave out `names`, for which the format has no place.
  [[noreturn]] static void refuse_names(const std::string& text,
                                        std::span<const std::string> names);

  // For a format that has one copy of each buffer.
  void warn_of_buffers(std::span<const Entry> entries) const;
};

}  // namespace shardkeep
