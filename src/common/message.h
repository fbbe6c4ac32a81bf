// The text of errors. A refusal names the value, the limit and the remedy.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace moesaic {

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

}  // namespace moesaic
