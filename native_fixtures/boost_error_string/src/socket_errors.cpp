#include "socket_errors.h"

#include <cstring>
#include <string>

class SocketCategory : public boost::system::error_category {
public:
    const char *name() const noexcept override { return "socket"; }

    std::string message(int code) const override {
        return std::strerror(code);  // Builds a 32-byte string wherever the caller made room for one.
    }
};

const boost::system::error_category &socket_category() {
    static const SocketCategory category;
    return category;
}
