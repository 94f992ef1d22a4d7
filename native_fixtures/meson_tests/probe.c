/* Does what its arguments say, so that one program can stand for many tests. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int overflow(int size) {
    char *block = malloc(size);
    block[size] = 1;
    free(block);
    return 0;
}

static int leak(int status) {
    for (int copy = 0; copy < 4; copy++) puts(strdup("lost"));
    return status;
}

static int converse(void) {
    char line[80];
    while (printf("%s> ", isatty(0) ? "terminal" : "pipe"), fflush(stdout), fgets(line, sizeof line, stdin)) {
        if (!strcmp(line, "overflow\n")) overflow(8);
        printf("got %s", line);
    }
    return 0;
}

int main(int count, char **words) {
    const char *verb = count > 1 ? words[1] : "", *object = count > 2 ? words[2] : "0";
    if (!strcmp(verb, "exit")) return atoi(object);
    if (!strcmp(verb, "overflow")) return overflow(8);
    if (!strcmp(verb, "leak")) return leak(atoi(object));
    if (!strcmp(verb, "wrap")) return printf("%d\n", INT_MAX + count) < 0;
    if (!strcmp(verb, "getenv")) return !getenv(object) || puts(getenv(object)) < 0;
    if (!strcmp(verb, "open")) return access(object, R_OK) != 0;
    if (!strcmp(verb, "converse")) return converse();
    if (!strcmp(verb, "abort")) abort();
    while (!strcmp(verb, "hang")) pause();
    for (int index = 2; index < count; index++) puts(words[index]);
    return strcmp(verb, "print") != 0;
}
