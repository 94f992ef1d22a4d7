/* The bugs that `pytest-sanitize doctor` plants. Each marked line must be reported by the tool that it names. */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

static int shared;

static void *write_shared(void *unused) {
    shared++; /* tsan */
    return unused;
}

void plant_tsan(int one) {
    pthread_t first, second;
    pthread_create(&first, NULL, write_shared, NULL);
    pthread_create(&second, NULL, write_shared, NULL);
    pthread_join(first, NULL);
    pthread_join(second, NULL);
}

void plant_asan(int one) {
    char *block = malloc(1);
    block[one] = 0; /* asan valgrind */
    free(block);
}

void plant_valgrind(int one) { plant_asan(one); }

void plant_ubsan(int one) {
    shared = INT_MAX + one; /* ubsan */
}

void plant_lsan(int one) {
    for (int i = 0; i < 10; i++)
        shared = malloc(100) != NULL; /* lsan */
}

void plant_none(int one) {
    *(int *)(long)one = 0; /* none */
}

int main(void) {
    int *unset = malloc(sizeof *unset);
    if (*unset) /* msan */
        shared = 1;
    free(unset);
    return 0;
}
