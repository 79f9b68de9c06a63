#include "formats/torch/archive.h"

#include <array>

#include "catalog/limits.h"
#include "encoding/zip/reader.h"
#include "encoding/zip/records.h"
#include "engine/io_options.h"
#include "formats/torch/wrapper.h"
#include "kernels/crc32.h"
#include "tensor/items.h"

namespace shardkeep::torch {
namespace {

using pickle::Object;
using pickle::Type;

// The number with which the legacy form starts, as a pickle spells it.
constexpr std::string_view kLegacyMark = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

constexpr std::string_view kLegacyMarkAsText = "L119547037146038801333356L\n";  // In protocol 1.

bool starts_as_legacy(std::string_view start) {
  return start.starts_with(kLegacyMarkAsText) ||
         (start.starts_with('\x80') && start.find(kLegacyMark) != std::string::npos);
}

constexpr std::array<std::pair<std::string_view, DType>, 12> kStorages = {{
    {"BoolStorage", DType::kBool},
    {"ByteStorage", DType::kUInt8},
    {"CharStorage", DType::kInt8},
    {"ShortStorage", DType::kInt16},
    {"IntStorage", DType::kInt32},
    {"LongStorage", DType::kInt64},
    {"HalfStorage", DType::kFloat16},
    {"BFloat16Storage", DType::kBFloat16},
    {"FloatStorage", DType::kFloat32},
    {"DoubleStorage", DType::kFloat64},
    {"ComplexFloatStorage", DType::kComplex64},
    {"ComplexDoubleStorage", DType::kComplex128},
}};

// For a quantized storage, returns the dtype of its bare numbers.
std::optional<DType> storage_dtype(const Object& global) {
  if (global.type != Type::kGlobal || !global.text.starts_with("torch.")) return std::nullopt;
  const std::string_view name = global.text.substr(global.text.rfind('.') + 1);
  if (name == "UntypedStorage" || name.starts_with("QUInt")) return DType::kUInt8;
  if (name == "QInt8Storage") return DType::kInt8;
  if (name == "QInt32Storage") return DType::kInt32;
  for (const auto& [spelling, dtype] : kStorages) {
    if (spelling == name) return dtype;
  }
  return std::nullopt;
}

bool is_storage_id(const Object& id) {
  return id.type == Type::kTuple && id.items.size() >= 5 && id.items[0]->text == "storage";
}

std::string storage_name(const Object& key) {
  return "data/" +
         (key.type == Type::kInt ? std::to_string(key.number) : std::string(key.string()));
}

[[noreturn]] void refuse_big_endian() {
  fail(Fault::kInvalid, "it was written on a big-endian machine, which is not supported");
}

// The function that makes a dense tensor and its arguments, from inside any wrappers.
std::pair<std::string_view, const Object*> rebuild_call(const Object* object) {
  constexpr int kMostWrappers = 8;
  std::string_view function = object->class_name();
  const Object* arguments = &object->part(Object::kArguments);
  for (int i = 0; i < kMostWrappers && arguments->type == Type::kTuple; ++i) {
    const size_t count = arguments->items.size();
    if (count >= 3 && function.starts_with("torch._tensor._rebuild_from_type")) {
      function = arguments->items[0]->text;
      arguments = arguments->items[2];
    } else if (count >= 1 && (function.starts_with("torch._utils._rebuild_parameter") ||
                              function == "torch._utils._rebuild_device_tensor_from_cpu_tensor")) {
      function = arguments->items[0]->class_name();
      arguments = &arguments->items[0]->part(Object::kArguments);
    } else {
      break;
    }
  }
  return {function, arguments};
}

void check_within(const View& view) {
  if (volume(view.shape) == 0) return;
  int64_t end = checked_add(view.offset, size_of(view.dtype));
  for (size_t d = 0; d < view.shape.size(); ++d) {
    end = checked_add(end, checked_mul(view.shape[d] - 1, view.strides[d]));
  }
  if (end > view.storage.end) {
    fail(Fault::kDamaged, "a tensor of shape {} reaches past the end of its storage",
         to_string(view.shape));
  }
}

}  // namespace

Item View::item(Scope scope) const {
  Spec spec = tensor_spec(dtype, shape, "torch");
  spec.scope = scope;
  return tensor_item(std::move(spec), source, offset, strides);
}

bool Archive::is_one(const ReadFile& file) {
  const std::string start = read_text(file, 0, std::min<int64_t>(file.size(), 32));
  return start.starts_with(zip::kLocalMark) || starts_as_legacy(start);
}

Archive::Archive(const SourceFile& part, const std::shared_ptr<const ReadFile>& file, int64_t begin,
                 int64_t end)
    : path_(part.path()), source_(part.number), file_(file) {
  const std::string start = read_text(*file, begin, std::min<int64_t>(end - begin, 32));
  if (start.starts_with(zip::kLocalMark)) {
    read_zip(part, begin, end);
  } else if (starts_as_legacy(start)) {
    read_legacy(begin, end);
  } else {
    fail(Fault::kDamaged, "what is at byte {} does not start as torch.save's output does", begin);
  }
}

Archive::Archive(const SourceFile& part, const std::shared_ptr<const ReadFile>& file)
    : path_(part.path()),
      source_(part.number),
      file_(file),
      document_(std::make_unique<pickle::Document>(file, 0, file->size())) {}

Archive Archive::open(const SourceFile& part) {
  const auto file = part.open();
  return reading(part.path(), [&] { return Archive(part, file, 0, file->size()); });
}

void Archive::read_zip(const SourceFile& part, int64_t begin, int64_t end) {
  const std::vector<zip::Member> members = zip::read_members(*file_, begin, end);
  const auto pickled = std::ranges::find_if(members, [](const zip::Member& member) {
    return member.name.ends_with("/data.pkl") && std::ranges::count(member.name, '/') == 1;
  });
  if (pickled == members.end()) {
    fail(Fault::kInvalid, "it is a zip archive with no data.pkl, so torch.save did not write it");
  }
  const std::string folder = pickled->name.substr(0, pickled->name.find('/') + 1);
  // PyTorch can be told to leave the CRCs out.
  const bool has_crcs = pickled->crc != 0;
  for (const zip::Member& member : members) {
    if (!member.name.starts_with(folder)) continue;
    const std::string name = member.name.substr(folder.size());
    if (!member.is_stored) {
      if (name != "data.pkl" && !name.starts_with("data/")) continue;
      fail(Fault::kInvalid,
           "its member {} is compressed or encrypted, so it has been packed anew. Load it with "
           "PyTorch and save it again",
           quote(name));
    }
    const CrcRange crc_range{member.offset, member.offset + member.size, has_crcs ? member.crc : 0};
    if (!members_.emplace(name, crc_range).second) {
      fail(Fault::kDamaged, "it has the member {} twice", quote(name));
    }
    if (!has_crcs) continue;
    part.source.crc_ranges->add(crc_range);
    if (name.starts_with("data")) fingerprint_ = mix(fingerprint_, crc_range.crc);
  }
  const CrcRange& crc_range = members_.at("data.pkl");
  check(crc_range, "data.pkl");
  if (member("byteorder") == "big") refuse_big_endian();
  document_ = std::make_unique<pickle::Document>(file_, crc_range.begin, crc_range.end);
}

void Archive::read_legacy(int64_t begin, int64_t end) {
  const pickle::Document mark(file_, begin, end);
  const pickle::Document version(file_, mark.end(), end);
  const pickle::Document system(file_, version.end(), end);
  if (!system.root()["little_endian"].is_true()) refuse_big_endian();
  document_ = std::make_unique<pickle::Document>(file_, system.end(), end);
  std::unordered_map<std::string, int64_t> item_sizes;
  for (const Object* id : document_->persistent_ids()) {
    if (!is_storage_id(*id)) continue;
    const auto dtype = storage_dtype(*id->items[1]);
    if (dtype) item_sizes.emplace(storage_name(*id->items[2]), size_of(*dtype));
  }
  const pickle::Document keys(file_, document_->end(), end);
  int64_t at = keys.end();
  const auto need = [&](int64_t bytes) {
    if (bytes >= 0 && bytes <= end - at) return;
    fail(Fault::kDamaged, "it is cut off: its save, copy or download did not finish");
  };
  for (const Object* key : keys.root().elements()) {
    const auto item_size = item_sizes.find(storage_name(*key));
    if (item_size == item_sizes.end()) fail(Fault::kDamaged, "it has a storage of no known type");
    int64_t count = 0;
    need(sizeof count);
    file_->read(at, std::as_writable_bytes(std::span(&count, 1)));
    at += static_cast<int64_t>(sizeof count);
    const int64_t bytes = checked_mul(count, item_size->second);
    need(bytes);
    members_[item_size->first] = {at, at + bytes, 0};
    at += bytes;
  }
}

void Archive::check(const CrcRange& crc_range, std::string_view name) const {
  if (fingerprint_ == 0) return;
  uint32_t crc = 0;
  for (int64_t at = crc_range.begin; at < crc_range.end; at += kMiB) {
    const std::string bytes = read_text(*file_, at, std::min(kMiB, crc_range.end - at));
    crc ^= crc32_share(crc32_of(std::as_bytes(std::span(bytes))),
                       crc_range.end - at - std::ssize(bytes));
  }
  if (crc != crc_range.crc) fail(Fault::kDamaged, "it is damaged: its {} fails its CRC", name);
}

std::optional<std::string> Archive::member(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) return std::nullopt;
  const CrcRange& crc_range = found->second;
  if (crc_range.end - crc_range.begin > kLargestJsonFile)
    fail(Fault::kDamaged, "its {} is larger than the limit of 100 MB", name);
  check(crc_range, name);
  return read_text(*file_, crc_range.begin, crc_range.end - crc_range.begin);
}

void Archive::close() {
  file_ = nullptr;
  document_->close();
}

std::optional<View> Archive::storage(const Object& object) const {
  if (object.type != Type::kPersistent || !is_storage_id(*object.items[0])) return std::nullopt;
  const Object& id = *object.items[0];
  const auto dtype = storage_dtype(id.element(1));
  if (!dtype) return std::nullopt;
  const std::string name = storage_name(id.element(2));
  const auto found = members_.find(name);
  if (found == members_.end()) fail(Fault::kDamaged, "it lacks its storage {}", quote(name));
  const int64_t item = size_of(*dtype);
  View view{*dtype, {id.element(4).integer()}, {item}, source_, found->second.begin, found->second};
  // Until 2018 a storage could be a part of another.
  if (id.items.size() > 5 && !id.items[5]->is_none()) {
    view.offset = checked_add(view.offset, checked_mul(id.items[5]->element(1).integer(), item));
    view.shape = {id.items[5]->element(2).integer()};
  }
  check_shape(view.shape);
  check_within(view);
  return view;
}

std::optional<View> Archive::view(const Object& object) const {
  std::optional<View> view = signed_view(object);
  return view && (view->is_negated || view->is_conjugated) ? std::nullopt : view;
}

std::optional<View> Archive::signed_view(const Object& object) const {
  const auto wrapper = Wrapper::of(object);
  if (!wrapper) return dense_view(object);
  const Object* weight = wrapper->weight();
  const auto view = weight != nullptr ? dense_view(*weight) : std::nullopt;
  return view && view->dtype == wrapper->dtype && view->shape == wrapper->shape ? view
                                                                                : std::nullopt;
}

std::optional<View> Archive::dense_view(const Object& object) const {
  if (object.type != Type::kRecord) return storage(object);
  const auto [function, arguments] = rebuild_call(&object);
  const bool typed = function == "torch._utils._rebuild_tensor_v3";
  if (!typed && function != "torch._utils._rebuild_tensor_v2" &&
      function != "torch._utils._rebuild_tensor") {
    return std::nullopt;
  }
  std::optional<View> view = storage(arguments->element(0));
  const auto dtype = typed ? dtype_of(arguments->element(6)) : std::nullopt;
  if (!view || (typed && !dtype)) return std::nullopt;
  // The last argument says that the values are to be negated or conjugated on use.
  const size_t flags = typed ? 7 : 6;
  if (arguments->elements().size() > flags) {
    const Object& given = arguments->element(flags);
    view->is_negated = given["neg"].is_true();
    view->is_conjugated = given["conj"].is_true();
    const auto known = std::ranges::count(std::array{view->is_negated, view->is_conjugated}, true);
    if (std::ssize(given.members()) != 2 * known) return std::nullopt;
  }
  view->dtype = dtype.value_or(view->dtype);
  const int64_t item = size_of(view->dtype);
  view->offset = checked_add(view->offset, checked_mul(arguments->element(1).integer(), item));
  view->shape = dims_of(arguments->element(2));
  check_shape(view->shape);
  view->strides = dims_of(arguments->element(3));
  if (view->strides.size() != view->shape.size()) {
    fail(Fault::kDamaged, "a tensor's strides do not suit its shape {}", to_string(view->shape));
  }
  for (size_t d = 0; d < view->shape.size(); ++d) {
    view->strides[d] = view->shape[d] > 1 ? checked_mul(view->strides[d], item) : item;
  }
  check_within(*view);
  return view;
}

void for_each_archive(const std::vector<SourceFile>& parts,
                      const std::function<void(size_t, Archive)>& use) {
  constexpr int kLeastThreads = 4;  // They mostly wait for storage.
  // Collects all failures, so that the lowest rank's is reported whichever thread is first.
  std::vector<std::optional<Error>> failures(parts.size());
  parallel_for(std::ssize(parts), std::max(kLeastThreads, default_threads()), [&](int64_t at, int) {
    const auto index = static_cast<size_t>(at);
    failures[index] = capture_error([&] {
      Archive archive = Archive::open(parts[index]);
      reading(parts[index].path(), [&] { use(index, std::move(archive)); });
    });
  });
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const auto& error = failures[i])
      fail(error->fault(), "{} ({})", error->what(), parts[i].source.role);
  }
}

std::optional<DType> dtype_of(const Object& global) {
  constexpr std::string_view kModule = "torch.";
  if (global.type != Type::kGlobal || !global.text.starts_with(kModule)) return std::nullopt;
  const std::string_view name = global.text.substr(kModule.size());
  const auto dtype = find_dtype(name);
  return dtype && name_of(*dtype) == name ? dtype : std::nullopt;
}

std::string_view storage_class(DType dtype) {
  for (const auto& [spelling, own] : kStorages) {
    if (own == dtype) return spelling;
  }
  return "";
}

Dims dims_of(const Object& sequence) {
  if (sequence.elements().size() > kMostDimensions) {
    fail(Fault::kDamaged, "a shape has more than {} dimensions", kMostDimensions);
  }
  Dims dims;
  for (const Object* number : sequence.elements()) dims.push_back(number->integer());
  return dims;
}

}  // namespace shardkeep::torch
