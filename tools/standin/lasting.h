// State that outlives main.
#pragma once

// Makes a global that is never destroyed. The process may exit while other threads work or wait in the stand-in.
template <class Value> Value& lasting() { return *new Value(); }
