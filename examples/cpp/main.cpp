// Runs the package that package_and_run.py builds. Needs libtorch, but no Python, Triton or plugin.
// Usage: run MODEL.pt2 [DEVICE]
#include <ATen/ops/equal.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) return std::cerr << "usage: " << argv[0] << " MODEL.pt2 [DEVICE]\n", 2;
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  at::Device device(argc > 2 ? argv[2] : "cuda");
  int failures = 0;
  for (int64_t rows : {5, 64, 1000}) {
    at::Tensor x = at::randn({rows, 64}, device);
    bool matches = at::equal(model.run({x})[0], x.add(x));
    std::cout << rows << " rows: " << (matches ? "matches" : "differs") << "\n";
    failures += !matches;
  }
  return failures;
}
