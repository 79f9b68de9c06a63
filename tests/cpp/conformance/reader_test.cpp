// The contract that every format in the table of open/formats.cpp must pass. A format's sample
// comes from its writer; one that has no writer needs a function in `write_sample`.
#include <numeric>

#include "../disks.h"
#include "catalog/reading.h"
#include "catalog/refusals.h"
#include "export/atomic_output.h"
#include "formats/paddle/pickler.h"
#include "formats/torch/pickler.h"
#include "open/formats.h"
#include "save/save.h"
#include "tensor/views.h"
#include "tools/convert.h"

namespace shardkeep::testing {
namespace {

using tree::Node;

constexpr const char* kSample = "/samples/sample";
constexpr const char* kValueName = "progress";
constexpr const char* kValue =
    R"([7,0.5,"NaN",null,{"$float":"-inf"},{"$int":"0x400000000000000000"}])";

struct Weight {
  std::string name;
  Dims shape;
  float first;  // Its elements count up from this.
};

std::vector<Weight> weights() {
  return {{"a.weight", {6, 10}, 100}, {"b.weight", {4, 5, 3}, 200}, {"b.bias", {8}, 300}};
}

Checkpoint save_source(const std::shared_ptr<Store>& store) {
  State state(0);
  std::deque<std::vector<float>> tensors;
  for (const auto& [name, shape, first] : weights()) {
    std::vector<float>& values = tensors.emplace_back(volume(shape));
    std::iota(values.begin(), values.end(), first);
    state.add_tensor("model/" + name,
                     state.add_layout({Kind::kTensor, Scope::kShared, DType::kFloat32, shape}),
                     values.data());
  }
  state.add_value(std::vector<std::string>{kValueName}, state.add_layout({Kind::kValue}), kValue);
  state.finish();
  save(
      store, "/source", *lone_group(), [&]() -> const State& { return state; }, Replace::kNo, {},
      "split *");
  return open_checkpoint(store, "/source");
}

Node weights_of(const Checkpoint& source) {
  Node dict;
  for (const Weight& weight : weights())
    dict.add({weight.name}, Node::tensor(source.catalog.find("model/" + weight.name)->item));
  return dict;
}

// As two ranks save it under ZeRO's stage 2.
void add_deepspeed_files(const Conversion& conversion, FolderOutput& folder) {
  Node model = tree::from_json(R"({"dp_world_size":2,"param_shapes":[{}]})");
  Node& shapes = model.find("param_shapes")->members[0].node;
  std::vector<Slab> slabs;
  for (const auto& [key, node] : model.add({"module"}, weights_of(*conversion.source)).members) {
    const Dims& shape = node.item.spec->shape;
    shapes.add(key, Node::value(fmt::format(R"({{"$torch":["size",{}]}})", to_string(shape))));
    slabs.push_back({reshaped(node.item, {volume(shape)}), 0, volume(shape)});
  }
  folder.add(torch::archive_file(conversion, "tag0/mp_rank_00_model_states.pt", model));
  const Item flat = joined(slabs, 0);
  const int64_t half = flat.spec->shape[0] / 2;
  for (const int rank : {0, 1}) {
    Node root = tree::from_json(R"({"optimizer_state_dict":{"partition_count":[2],
        "base_optimizer_state":{"state":{},"param_groups":[{"params":[0]}]}}})");
    root.members[0]
        .node.add({"single_partition_of_fp32_groups"}, {Node::kList})
        .add({}, Node::tensor(joined({{flat, rank * half, half}}, 0)));
    folder.add(torch::archive_file(
        conversion, fmt::format("tag0/zero_pp_rank_{}_mp_rank_00_optim_states.pt", rank), root));
  }
  folder.add("latest", "tag0");
}

// A DTensor of PyTorch 2.6 whose rows are in two halves, with only what a reader needs of it.
void write_dtensor(pickle::Writer& out, const Weight& weight, int rank) {
  const auto write_view = [&](const std::string& key, const Dims& shape) {
    out.call("torch._utils", "_rebuild_tensor_v2", [&] {
      out.persistent([&] {
        out.string("storage");
        out.global("torch", "FloatStorage");
        out.string(key);
        out.string("cpu");
        out.integer(volume(shape));
      });
      out.integer(0);
      out.numbers(shape);
      out.numbers(dense_strides(shape, 1));
    });
  };
  Node state = tree::from_json(fmt::format(
      R"({{"_spec":{{"mesh":{{"_flatten_mesh_list":[0,1],"_coordinate_on_dim":[{}]}},
                     "placements":[{{"dim":0}}]}}}})",
      rank));
  state.find("_spec")->find("placements")->members[0].node.text = "torch.distributed.tensor.Shard";
  state.find("_spec")->find("mesh")->add({"mesh"}, {Node::kTensor, "mesh"});
  state.add({"_local_tensor"}, {Node::kTensor, weight.name});
  Dims half = weight.shape;
  half[0] /= 2;
  out.call("torch._tensor", "_rebuild_from_type_v2", [&] {
    out.global("torch._utils", "_rebuild_wrapper_subclass");
    out.global("torch.distributed.tensor", "DTensor");
    out.tuple([&] {
      out.global("torch.distributed.tensor", "DTensor");
      out.global("torch", "float32");
      out.numbers(weight.shape);
    });
    torch::write_node(out, state, [&](const Node& tensor) {
      write_view(tensor.text, tensor.text == "mesh" ? Dims{2} : half);
    });
  });
}

// As one of two ranks saves it under FSDP2.
zip::Writer dtensor_archive(int rank) {
  zip::Writer archive;
  pickle::Writer out;
  out.dict([&] {
    for (const Weight& weight : weights()) {
      out.string(weight.name);
      write_dtensor(out, weight, rank);
      std::vector<float> values(static_cast<size_t>(volume(weight.shape) / 2));
      std::iota(values.begin(), values.end(),
                weight.first + static_cast<float>(rank * std::ssize(values)));
      archive.add_text("a/data/" + weight.name, {reinterpret_cast<const char*>(values.data()),
                                                 values.size() * sizeof(float)});
    }
  });
  archive.add_text("a/data/mesh", std::string(2 * sizeof(float), '\0'));
  archive.add_text("a/data.pkl", std::move(out).finish());
  archive.finish_archive();
  return archive;
}

void write_sample(const Format& format, const Checkpoint& source,
                  const std::shared_ptr<Store>& store) {
  Conversion conversion{&source, store, kSample, {}, Replace::kNo, {}, ignore_log, [](int64_t) {}};
  if (format.has_shards) conversion.max_shard_size = 1;
  if (format.has_ranks) conversion.tp = 2;
  Checkpoint model = source;
  if (format.contents != Format::kAll) model = select(source, {.only = {"model"}});
  conversion.source = &model;
  if (format.write != nullptr) return convert(conversion, format.name);

  FolderOutput folder(conversion);
  std::deque<zip::Writer> archives;
  const std::vector<Listed> no_items;
  if (format.name == "torch-ranks") {
    for (const int rank : {0, 1}) {
      folder.add(archives.emplace_back(dtensor_archive(rank))
                     .output(fmt::format("model_world_size_2_rank_{}.pt", rank), source.sources,
                             no_items));
    }
  } else if (format.name == "deepspeed") {
    add_deepspeed_files(conversion, folder);
  } else if (format.name == "paddle") {
    folder.add(paddle::pickle_file("model_state.pdparams", weights_of(source),
                                   std::make_shared<Sources>(source.sources)));
  } else {
    FAIL() << "the format " << format.name << " has no writer, so it needs a sample here";
  }
  const auto none = [](const std::string&) { return false; };
  folder.publish(none, none);
}

void expect_box(const Checkpoint& checkpoint, const Weight& weight, const Box& box) {
  const Entry* entry = checkpoint.catalog.find("model/" + weight.name);
  ASSERT_NE(entry, nullptr) << weight.name << " is missing, with no error";
  ASSERT_EQ(entry->spec().dtype, DType::kFloat32);
  ASSERT_EQ(entry->spec().shape, weight.shape);
  std::vector<float> found(static_cast<size_t>(box.volume()));
  read_part(checkpoint, entry->name, entry->item, box, DType::kFloat32,
            reinterpret_cast<std::byte*>(found.data()), IoOptions::serial());
  std::vector<float> expected;
  for (const int64_t position : positions_of(box, weight.shape))
    expected.push_back(weight.first + static_cast<float>(position));
  EXPECT_EQ(found, expected) << weight.name << to_string(box);
}

class EveryReader : public ::testing::TestWithParam<Format> {
 protected:
  void SetUp() override { write_sample(GetParam(), save_source(store), store); }

  // Opens the sample in `from`, and reads all of it as a conversion would. Whatever it gets must be
  // right. Returns the error, if any.
  static std::string read_all(const std::shared_ptr<Store>& from) {
    return error_of([&] {
      const Checkpoint checkpoint = open_checkpoint(from, kSample);
      check_convertible(checkpoint, std::vector<std::string>{"model", "optimizer", kValueName});
      for (const Weight& weight : weights())
        expect_box(checkpoint, weight, Box::whole(weight.shape));
      if (GetParam().write == nullptr || GetParam().contents != Format::kAll) return;
      const Entry* value = checkpoint.catalog.find(kValueName);
      EXPECT_EQ(value != nullptr ? value->item.json() : "", kValue);
    });
  }

  std::vector<std::string> sample_files() const {
    std::vector<std::string> paths = store->paths();
    std::erase_if(paths, [&](const std::string& path) {
      return !path.starts_with(kSample) || store->status(path).value_or(FileStatus{}).is_folder;
    });
    return paths;
  }

  // Whether the sample cannot be read without this file.
  bool holds_weights(const std::string& path) const {
    const Checkpoint checkpoint = open_checkpoint(store, kSample);
    bool found = false;
    for (const Weight& weight : weights()) {
      checkpoint.catalog.find("model/" + weight.name)->item.boxes([&](const StoredBox& stored) {
        found = found || checkpoint.sources.files[stored.source].path == path;
      });
    }
    return found;
  }

  // Distributes the files over two machines, each with a path of its own. A third has none.
  Disks spread_out() const {
    Disks disks = empty_disks(3);
    size_t turn = 0;
    for (const std::string& path : sample_files()) {
      // In Shardkeep's own format, the files of a rank stay together.
      const size_t machine = GetParam().name == "shardkeep" ? 1 : ++turn % 2;
      put_file(*disks[machine], folder_on(machine) + path, store->content(path));
    }
    return disks;
  }

  // Four ranks load the weights. Returns their error, after which no tensor may have changed.
  static std::string load_on(const Disks& disks) {
    const auto errors = errors_on({2, 0, 1, 1}, [&](size_t machine, Group& group) {
      State state(group.rank());
      std::deque<std::vector<float>> found;
      for (const auto& [name, shape, first] : weights()) {
        state.add_tensor("model/" + name,
                         state.add_layout({Kind::kTensor, Scope::kShared, DType::kFloat32, shape}),
                         found.emplace_back(volume(shape), -1).data());
      }
      state.finish();
      const Receiver receiver{[&](const Checkpoint&) { return Request{&state, {"model"}}; },
                              [](const Loaded&) {}};
      const auto problem = capture_error([&] {
        load(disks[machine], folder_on(machine) + kSample, group, receiver,
             {.log = ignore_log, .node_local = true});
      });
      for (size_t i = 0; i < found.size(); ++i) {
        std::vector<float> expected(found[i].size(), -1);
        if (!problem) std::iota(expected.begin(), expected.end(), weights()[i].first);
        EXPECT_EQ(found[i], expected) << weights()[i].name;
      }
      if (problem) throw Error(*problem);
    });
    EXPECT_THAT(errors, ::testing::Each(errors[0]));
    return errors[0];
  }

  std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
};

TEST_P(EveryReader, GivesBackTheTensorsAndValues) {
  const bool shares_a_reader = GetParam().name == "megatron-dist";
  EXPECT_EQ(open_checkpoint(store, kSample).format, shares_a_reader ? "megatron" : GetParam().name);
  EXPECT_EQ(read_all(store), "");
  EXPECT_TRUE(std::ranges::any_of(sample_files(), [&](auto& path) { return holds_weights(path); }));
}

TEST_P(EveryReader, ReadsAnyBox) {
  const Checkpoint checkpoint = open_checkpoint(store, kSample);
  Random random(1);
  for (int round = 0; round < 30; ++round) {
    for (const Weight& weight : weights())
      expect_box(checkpoint, weight, random.box_in(weight.shape));
  }
}

TEST_P(EveryReader, NamesAFileThatIsCutOff) {
  for (const std::string& path : sample_files()) {
    const size_t size = store->content(path).size();
    for (const size_t kept : {size_t{0}, size_t{5}, size / 2, size - 1}) {
      if (kept >= size) continue;
      SCOPED_TRACE(fmt::format("{} is cut to {} of {} bytes", path, kept, size));
      const auto damaged = store->copy();
      damaged->content(path).resize(kept);
      const std::string error = read_all(damaged);
      if (!error.empty() || holds_weights(path)) {
        EXPECT_THAT(error, HasSubstr(file_name_of(path)));
      }
    }
  }
}

TEST_P(EveryReader, NamesAFileThatIsMissing) {
  const std::vector<std::string> paths = sample_files();
  for (const std::string& path : paths) {
    SCOPED_TRACE(path + " is missing");
    const auto damaged = store->copy();
    damaged->remove(path);
    const std::string error = read_all(damaged);
    if (error.empty() && !holds_weights(path)) continue;
    // Where ranks number their files, the rank names the file. A sole file leaves only its folder.
    const std::string name = paths.size() == 1 ? "sample" : file_name_of(path);
    EXPECT_THAT(error, ::testing::AnyOf(HasSubstr(name),
                                        ::testing::ContainsRegex("of rank [01] is missing")));
  }
}

TEST_P(EveryReader, NeverTakesAnErrorOfStorageForAbsenceOrDamage) {
  int64_t query = 0;
  for (bool was_met = true; was_met; ++query) {
    store->fail_queries(EIO, query, 1);
    const std::string error = read_all(store);
    was_met = store->failed_queries() > 0;
    if (!error.empty()) {
      EXPECT_THAT(error, HasSubstr("Input/output error")) << "at query " << query;
    }
  }
  EXPECT_GT(query, 3);
}

// Each file's or folder's name, wherever another file has it, gets "../" for its first characters.
TEST_P(EveryReader, FollowsNoNameOutOfItsFolder) {
  const std::vector<std::string> paths = sample_files();
  int edits = 0;
  for (const std::string& named : store->paths()) {
    if (!named.starts_with(kSample + std::string("/"))) continue;
    for (const std::string& path : paths) {
      const auto edited = store->copy();
      const size_t at = edited->content(path).find(file_name_of(named));
      if (at == std::string::npos) continue;
      ++edits;
      edited->content(path).replace(at, 3, "../");
      edited->set_hook([&](std::string_view operation, const std::string& reached) {
        EXPECT_EQ(reached.find("/../"), std::string::npos) << operation << " " << reached;
      });
      ignore_errors([&] { open_checkpoint(edited, kSample); });
    }
  }
  // The files of DTensors name no other file.
  EXPECT_EQ(edits > 0, paths.size() > 1 && GetParam().name != "torch-ranks");
}

TEST_P(EveryReader, LoadsFilesThatAreSpreadOverMachines) { EXPECT_EQ(load_on(spread_out()), ""); }

TEST_P(EveryReader, RefusesWeightsThatNoMachineHasOrThatTwoHaveDifferently) {
  if (GetParam().name == "shardkeep") return;  // Its files' names tell the saves apart.
  for (const std::string& path : sample_files()) {
    if (!holds_weights(path)) continue;
    SCOPED_TRACE(path);
    const Disks disks = spread_out();
    put_file(*disks[2], folder_on(2) + path, store->content(path));
    EXPECT_EQ(load_on(disks), "");
    disks[2]->content(folder_on(2) + path).at(store->content(path).size() / 2) ^= 1;
    if (file_name_of(path) != "mp_rank_00_model_states.pt") {  // Which may differ by machine.
      EXPECT_THAT(load_on(disks),
                  AllOf(HasSubstr(file_name_of(path) + "' differ"), HasSubstr(":" + folder_on(2))));
    }
    for (size_t machine = 0; machine < disks.size(); ++machine)
      disks[machine]->remove(folder_on(machine) + path);
    EXPECT_THAT(load_on(disks), AllOf(HasSubstr("looked at"), HasSubstr(":" + folder_on(1))));
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, EveryReader,
                         ::testing::ValuesIn(formats().begin(), formats().end()),
                         [](const auto& test) {
                           std::string name(test.param.name);
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

}  // namespace
}  // namespace shardkeep::testing
