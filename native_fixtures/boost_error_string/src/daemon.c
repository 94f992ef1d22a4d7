#include <stdio.h>
#include <string.h>

#include "connection.h"

int main(void) {
    char description[80] = {0};
    write_to_closed_peer(description, sizeof description - 1);
    puts(description);
    return strcmp(description, "IOError: Broken pipe") != 0;
}
