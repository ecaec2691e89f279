#include "kernel.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "files.h"
#include "machine.h"
#include "report.h"

static void translate(const std::string& ptx, const std::string& library) {
  const std::string python = from_run("STANDIN_PYTHON"), script = from_run("STANDIN_TRANSLATOR");
  const char* const words[] = {python.c_str(), "-B", script.c_str(), ptx.c_str(), library.c_str(), nullptr};
  // The call does not write its arguments, whatever its type says.
  char* const* arguments = const_cast<char* const*>(words);
  pid_t child;
  int status;
  bool ran = posix_spawn(&child, words[0], nullptr, nullptr, arguments, environ) == 0 && waitpid(child, &status, 0) > 0;
  if (!ran || status != 0) broken("the translator failed on " + ptx);
}

int capability_of(const void* cubin) {
  Elf64_Ehdr elf;
  std::memcpy(&elf, cubin, sizeof elf);
  // It is the lowest byte of the flags, and from version 8 of the format the next one.
  const int shift = elf.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  return (elf.e_flags >> shift) & 0xff;
}

Translation translate_kernel(const void* cubin) {
  const std::string kept = kept_path(cubin);
  if (!machine.executes) return {kept, ""};
  std::ostringstream ptx;
  if (!(ptx << std::ifstream(kept + ".ptx").rdbuf())) broken("a cubin with no PTX at " + kept + ".ptx");

  // Named by the text, so that a fault planted in the kept PTX takes effect.
  const std::string library = from_run("STANDIN_TRANSLATIONS") + "/" + digest(ptx.str()) + ".so";
  if (access(library.c_str(), R_OK) != 0) translate(kept + ".ptx", library);
  return {kept, library};
}

Kernel load_kernel(const Translation& translation, Device& device) {
  Kernel kernel{translation.kept, &device};
  if (!machine.executes) return kernel;
  void* library = dlopen(translation.library.c_str(), RTLD_NOW);
  if (!library) broken(dlerror());
  kernel.run = reinterpret_cast<void (*)(Thread*)>(dlsym(library, "run"));
  kernel.parameter_bytes = *static_cast<u32*>(dlsym(library, "parameter_bytes"));
  kernel.most_threads = *static_cast<u32*>(dlsym(library, "most_threads"));
  reinterpret_cast<void (*)()>(dlsym(library, "declare_tables"))();
  return kernel;
}
