/* setuptools names an object file after its source, so the second form needs a source of its own. */
#define FIXED
#include "wordtable.c"
