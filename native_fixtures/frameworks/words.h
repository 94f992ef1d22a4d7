#pragma once

#ifdef __cplusplus
extern "C" {
#endif

int word_length(const char *word); /* Overflows its copy of a word of 8 letters. */
int word_initial(const char *word); /* Leaks its copy of the word. */
int word_hash(const char *word); /* Overflows an int from 7 letters on. */
int first_letter(const char *word); /* Does not expect NULL. */

#ifdef __cplusplus
}
#endif
