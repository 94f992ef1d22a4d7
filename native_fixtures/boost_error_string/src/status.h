#pragma once

#include <string>

// Owns a copy of its message, so nothing here dangles.
class Status {
public:
    static Status OK() { return Status("OK", ""); }
    static Status IOError(const std::string &message) { return Status("IOError", message); }

    std::string ToString() const {
        std::string text(code_);
        text += ": ";
        text += message_;
        return text;
    }

private:
    Status(const char *code, const std::string &message) : code_(code), message_(message) {}

    const char *code_;
    std::string message_;
};
