// Lets the core use a client that is written in Python, and lets Python host the program.
#include <unistd.h>

#include <cstring>

#include "binding/binding.h"
#include "cli/program.h"
#include "store/client.h"
#include "store/url.h"

namespace shardkeep::binding {
namespace {

// An interpreter that is exiting ends any thread that wants the GIL by unwinding its stack, which
// would abort the process. Such a thread sleeps until the end instead. `call` must not throw.
template <typename Call>
auto or_sleep(const Call& call) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) ::pause();
    }
  } guard;
  const auto result = call();
  guard.returned = true;
  return result;
}

// The GIL, for any thread, at any time of the process's life.
class AnyThreadGil {
 public:
  AnyThreadGil() {
    if (Py_IsInitialized() == 0) fail(Fault::kIo, "Python is exiting");
    state_ = or_sleep([] { return PyGILState_Ensure(); });
  }
  ~AnyThreadGil() { PyGILState_Release(state_); }
  AnyThreadGil(const AnyThreadGil&) = delete;
  AnyThreadGil& operator=(const AnyThreadGil&) = delete;

 private:
  PyGILState_STATE state_;
};

// The core's memory, for the length of one call. A request that has been given up may still be
// running, and then finds it empty. All uses hold the GIL.
struct Window {
  std::span<const std::byte> bytes;
  bool is_writable = false;

  void check(size_t offset, size_t size) const {
    if (offset > bytes.size() || size > bytes.size() - offset) {
      throw nb::value_error("the request is over, or its answer is too long");
    }
  }
};

class Loan {
 public:
  explicit Loan(Window window) : object_(nb::cast(window)) {}
  ~Loan() { *nb::inst_ptr<Window>(object_) = {}; }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  nb::handle object() const { return object_; }

 private:
  nb::object object_;
};

using Tag = std::optional<std::string>;

class PythonClient : public Client {
 public:
  explicit PythonClient(nb::handle client)
      : client_(client.inc_ref()), digest_(nb::cast<uint64_t>(client.attr("digest"))) {}
  ~PythonClient() override {
    ignore_errors([&] {
      const AnyThreadGil gil;
      client_.dec_ref();
    });
  }
  PythonClient(const PythonClient&) = delete;
  PythonClient& operator=(const PythonClient&) = delete;

  std::optional<Got> get(const std::string& url, int64_t offset,
                         std::span<std::byte> out) override {
    const auto got =
        lend<std::optional<std::pair<int64_t, std::string>>>({out, true}, "get", url, offset);
    return got ? std::optional(Got{got->first, got->second}) : std::nullopt;
  }
  std::optional<int64_t> size_of(const std::string& url) override {
    return ask<std::optional<int64_t>>("size_of", url);
  }
  bool is_folder(const std::string& url) override { return ask<bool>("is_folder", url); }
  std::vector<std::string> list(const std::string& url) override {
    return ask<std::vector<std::string>>("names_in", url);
  }
  bool put(const std::string& url, std::span<const std::byte> bytes, Replace replace) override {
    return lend<bool>({bytes}, "put", url, replace == Replace::kYes);
  }
  bool copy(const std::string& from, const std::string& to) override {
    return ask<bool>("copy", from, to);
  }
  void remove(const std::string& url) override { ask("remove", url); }
  bool has_folders(const std::string& url) override { return ask<bool>("has_folders", url); }
  void make_folder(const std::string& url) override { ask("make_folder", url); }
  void remove_folder(const std::string& url) override { ask("remove_folder", url); }
  bool move(const std::string& from, const std::string& to) override {
    return ask<bool>("move", from, to);
  }
  bool has_parts(const std::string& url) override { return ask<bool>("has_parts", url); }
  std::string begin_upload(const std::string& url) override {
    return ask<std::string>("begin_upload", url);
  }
  Tag put_part(const Upload& upload, int number, std::span<const std::byte> bytes) override {
    return lend<Tag>({bytes}, "put_part", upload.url, upload.id, number);
  }
  Tag copy_part(const Upload& upload, int number, const std::string& from, int64_t offset,
                int64_t size) override {
    return ask<Tag>("copy_part", upload.url, upload.id, number, from, offset, size);
  }
  Completion complete(const Upload& upload, const std::vector<std::string>& tags,
                      Replace replace) override {
    return ask<Completion>("complete", upload.url, upload.id, tags, replace == Replace::kYes);
  }
  void abort(const Upload& upload) override { ask("abort", upload.url, upload.id); }
  uint64_t access_digest() override { return digest_; }

 private:
  template <typename Result = void, typename... Arguments>
  Result ask(const char* request, const std::string& url, const Arguments&... arguments) const {
    const AnyThreadGil gil;
    return call_python(Fault::kIo, [&] {
      const nb::tuple all =
          nb::make_tuple(request, nb::bytes(url.data(), url.size()), arguments...);
      const nb::object answer =
          nb::steal(or_sleep([&] { return PyObject_Call(client_.ptr(), all.ptr(), nullptr); }));
      if (!answer.is_valid()) throw nb::python_error();
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(answer);
    });
  }

  template <typename Result, typename... Arguments>
  Result lend(Window window, const char* request, const std::string& url,
              const Arguments&... arguments) const {
    const AnyThreadGil gil;
    const Loan loan(window);
    return ask<Result>(request, url, arguments..., loan.object());
  }

  nb::handle client_;
  uint64_t digest_;
};

int host_program(nb::handle client, const nb::bytes& program,
                 const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> texts = {"shardkeep"};
  for (const nb::bytes& argument : arguments) texts.push_back(path_from(argument));
  std::vector<char*> argv(texts.size() + 1);
  std::ranges::transform(texts, argv.begin(), [](std::string& text) { return text.data(); });
  const auto store = store_for(client);
  std::string path = path_from(program);
  const nb::gil_scoped_release released;
  return cli::run_program(store, std::move(path), static_cast<int>(texts.size()), argv.data());
}

}  // namespace

std::shared_ptr<Store> store_for(nb::handle client) {
  return client.is_none() ? posix_store() : routing_store(std::make_shared<PythonClient>(client));
}

void bind_remote(nb::module_& module) {
  nb::enum_<Client::Completion>(module, "Completion")
      .value("DONE", Client::Completion::kDone)
      .value("TAKEN", Client::Completion::kTaken)
      .value("GONE", Client::Completion::kGone);
  nb::class_<Window>(module, "Window")
      .def("__len__", [](const Window& window) { return window.bytes.size(); })
      .def("read",
           [](const Window& window, size_t offset, size_t size) {
             window.check(offset, size);
             return nb::bytes(window.bytes.data() + offset, size);
           })
      .def("write", [](const Window& window, size_t offset, const nb::bytes& bytes) {
        if (!window.is_writable) throw nb::value_error("the request is over");
        window.check(offset, bytes.size());
        std::memcpy(const_cast<std::byte*>(window.bytes.data()) + offset, bytes.data(),
                    bytes.size());
      });
  module.def("is_url", [](const nb::bytes& path) { return is_url(path_from(path)); });
  module.def("normal_url", [](const nb::bytes& url) {
    const std::string normal = normal_url(path_from(url));
    return nb::bytes(normal.data(), normal.size());
  });
  module.def("run_program", host_program);
}

}  // namespace shardkeep::binding
