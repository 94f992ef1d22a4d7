#include "words.h"

#include <stdlib.h>
#include <string.h>

int word_length(const char *word) {
    char *copy = malloc(8);
    int length = 0;
    while ((copy[length] = word[length])) length++;
    free(copy);
    return length;
}

int word_initial(const char *word) {
    return strdup(word)[0];
}

int word_hash(const char *word) {
    int hash = 0;
    while (*word) hash = hash * 31 + *word++;
    return hash;
}

int first_letter(const char *word) {
    return *word;
}
