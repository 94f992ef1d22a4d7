/* Usage: trainer PORT. Starts a worker in a session of its own, as tmux would, trains, and hangs up on the worker. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void fail(const char *what) {
    perror(what);
    exit(1);
}

static void serve(int port, int ready) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    setsid();
#ifdef FIXED
    signal(SIGHUP, SIG_DFL);
#else
    signal(SIGHUP, SIG_IGN); /* The bug. */
#endif
    alarm(60); /* So that the example leaves nothing behind for good when it is run without the plugin. */
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1))
        fail("cannot listen");
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    if (write(ready, "+", 1) != 1)
        exit(1);
    for (;;)
        pause();
}

int main(int count, char **arguments) {
    int ready[2];
    char sign;
    if (count != 2) {
        fputs("usage: trainer PORT\n", stderr);
        return 2;
    }
    if (pipe(ready))
        fail("pipe");
    pid_t worker = fork();
    if (worker < 0)
        fail("fork");
    if (worker == 0)
        serve(atoi(arguments[1]), ready[1]);
    close(ready[1]);
    if (read(ready[0], &sign, 1) != 1)
        return 1;
    puts("trained");
    kill(worker, SIGHUP);
#ifdef FIXED
    waitpid(worker, NULL, 0);
#endif
    return 0;
}
