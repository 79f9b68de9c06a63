// Fits y = 2x + 1, and goes on where it was after a crash:
//
//   train RUN 300 150   kills itself after step 150, which is only in memory
//   train RUN 300       resumes from step 150
#include <shardkeep/checkpoint.h>
#include <shardkeep/checkpointer.h>

#include <array>
#include <csignal>
#include <iostream>

namespace sk = shardkeep;

namespace {

using Line = std::array<float, 2>;  // The slope and the intercept.

void train(const std::string& folder, int64_t steps, int64_t crash_after) {
  Line line = {0, 0};
  std::string rate = "0.1";
  sk::State state;
  state.add_tensor("model/line", sk::DType::kFloat32, {2}, line.data());
  state.add_value("learning_rate", &rate);

  sk::Checkpointer run(folder, {.keep = 2});
  const int64_t done = run.restore(state).value_or(0);
  std::cout << "starting after step " << done << '\n' << std::flush;
  for (int64_t step = done + 1; step <= steps; ++step) {
    const auto x = static_cast<float>((step % 5) - 2);
    const float error = (line[0] * x) + line[1] - ((2 * x) + 1);
    line[0] -= std::stof(rate) * error * x;
    line[1] -= std::stof(rate) * error;
    run.save(step, state, step % 100 == 0 ? sk::Persist::kYes : sk::Persist::kNo);
    if (step == crash_after) static_cast<void>(std::raise(SIGKILL));
  }
  run.close();
}

void show(const std::string& folder) {
  const sk::Checkpoint newest(folder);
  Line line{};
  newest.read("model/line", {.offset = {0}, .shape = {2}}, sk::DType::kFloat32,
              std::as_writable_bytes(std::span(line)));
  std::cout.precision(3);
  std::cout << "step " << newest.step().value_or(0) << ": y = " << line[0] << "x + " << line[1]
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: train RUN STEPS [STEP_TO_CRASH_AFTER]\n";
    return 2;
  }
  try {
    train(argv[1], std::stoll(argv[2]), argc == 4 ? std::stoll(argv[3]) : -1);
    show(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << "train: " << error.what() << '\n';
    return 1;
  }
}
