#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Writes, on an I/O thread, to a socket whose peer has gone. Describes the outcome, and returns the text's length. */
size_t write_to_closed_peer(char *description, size_t capacity);

#ifdef __cplusplus
}
#endif
