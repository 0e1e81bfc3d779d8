// Runs the portable kernels without Python, so that an emulator can. It reads the weights and the
// gradient of one matrix and the plans, takes a step, and writes the weights and the signs of the
// gradient.
#include <cstdio>
#include <cstdlib>

#include "cpu/kernels.h"

using namespace rg;

Plan read_plan() {
  Plan plan(std::getchar());
  if (std::fread(plan.data(), sizeof(Factor), plan.size(), stdin) != plan.size()) std::exit(1);
  return plan;
}

int main(int, char** argv) {
  Matrix matrix{};
  matrix.rows = std::atoi(argv[1]);
  matrix.cols = matrix.stride = std::atoi(argv[2]);
  matrix.scale = 1;
  Settings settings{};
  settings.method = {Stage(std::atoi(argv[3])), true, Stage(std::atoi(argv[4])), false};
  settings.lr = 0.125, settings.weight_decay = 0.25, settings.momentum = 0.75;
  settings.nesterov = true, settings.beta2 = 0.9, settings.seed = 7;
  const DType dtype = DType(std::atoi(argv[5]));

  const int64_t size = matrix.rows * matrix.cols, step = 1;
  std::vector<char> param(size * size_of(dtype)), grad(param.size());
  std::vector<float> momentum(size), estimator(size), second_moment(size);
  if (!std::fread(param.data(), param.size(), 1, stdin)) return 1;
  if (!std::fread(grad.data(), grad.size(), 1, stdin)) return 1;
  matrix.param = {param.data(), dtype};
  matrix.grad = {grad.data(), dtype};
  matrix.momentum.data = momentum.data();
  matrix.estimator.data = estimator.data();
  matrix.second_moment.data = second_moment.data();
  matrix.step = &step;

  const Kernels& kernels = *instruction_sets().back().kernels;
  const Iteration iteration{{read_plan(), read_plan(), read_plan()}, 1, 1e-7};
  kernels.step({matrix}, settings, iteration, 3);
  std::vector<uint8_t> bits((size + 7) / 8);
  float scale;
  kernels.pack_signs({{matrix.grad, size, bits.data(), &scale, 5}}, 3);
  std::fwrite(param.data(), param.size(), 1, stdout);
  std::fwrite(bits.data(), bits.size(), 1, stdout);
}
