// Runs an AOTInductor package that uses ext_tensor's ops, with no Python in the process.
//
//     run_package MODEL.pt2 INPUTS.pt OUTPUTS.pt [OP_LIBRARY...]
//
// The inputs are a tuple of tensors from torch.save, on the device that the model was compiled for.
// The outputs are saved in the same way.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <ext_tensor/libtorch.hpp>
#include <fstream>
#include <iostream>
#include <iterator>

static std::vector<at::Tensor> load_tensors(const char *path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "can't read ", path);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<at::Tensor> tensors;
  for (const c10::IValue &each : saved.toTupleRef().elements()) tensors.push_back(each.toTensor());
  return tensors;
}

static void save_tensors(const char *path, const std::vector<at::Tensor> &tensors) {
  const std::vector<c10::IValue> values(tensors.begin(), tensors.end());
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(values));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), bytes.size()).flush(), "can't write ", path);
}

int main(int argc, char **argv) try {
  TORCH_CHECK(argc >= 4,
              "pass a package, its inputs, a file for its outputs, and any op libraries");

  // These two lines are all that ext_tensor adds to an AOTInductor program.
  for (int i = 4; i < argc; i++) TORCH_CHECK(ext_library_load(argv[i]), ext_last_error());
  ext::register_with_libtorch();  // the built-in ops, and every library that is loaded by now

  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const std::vector<at::Tensor> outputs = model.run(load_tensors(argv[2]));
  TORCH_CHECK(ext_synchronize() == EXT_OK, ext_last_error());  // raises a GPU's bad id
  save_tensors(argv[3], outputs);
} catch (const std::exception &error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
