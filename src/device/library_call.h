#pragma once

#include <dlfcn.h>

namespace overspill {

// Calls a function of a loaded library whose header the build may lack. Returns its status, or -1
// if the library has no such function.
template <typename... Arguments>
int call_in(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr ? function(arguments...) : -1;
}

}  // namespace overspill
