#pragma once

#include <boost/system/error_code.hpp>

// No std::string appears in this name, so the linker cannot see that two sides disagree on what one is.
const boost::system::error_category &socket_category();
