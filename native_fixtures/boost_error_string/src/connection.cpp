#include "connection.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/local/connect_pair.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/write.hpp>
#include <thread>

#include "socket_errors.h"
#include "status.h"

namespace asio = boost::asio;

static Status to_status(const boost::system::error_code &error) {
    if (!error)
        return Status::OK();
    const boost::system::error_code socket_error(error.value(), socket_category());
    return Status::IOError(socket_error.message());  // With the old ABI, there is room for 8 bytes.
}

size_t write_to_closed_peer(char *description, size_t capacity) {
    asio::io_context context;
    asio::local::stream_protocol::socket ours(context), peer(context);
    asio::local::connect_pair(ours, peer);
    peer.close();

    std::string text;
    asio::async_write(ours, asio::buffer("heartbeat"), [&text](const boost::system::error_code &error, size_t) {
        text = to_status(error).ToString();
    });
    std::thread([&context] { context.run(); }).join();
    return text.copy(description, capacity);
}
