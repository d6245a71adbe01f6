#pragma once
#include <cstdlib>
inline int tune(const char* name, int usual = 0) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }
