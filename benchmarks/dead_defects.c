/* Memory errors of the kinds that an optimizer may delete. `./a.out N` commits the N-th; with no N it counts them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct pair { int a, b; };
int four = 4, result;
static int global[4];
static const int constant[4] = {1, 2, 3, 4};

static int item(int *items, int index) { return items[index]; }
static int *local_address(void) { int local = 1, *address = &local; return address; }

int main(int count, char **words) {
    int *heap, stack[4] = {0}, *pointer = NULL, unused;
    char text[8];
    switch (count > 1 ? atoi(words[1]) : 0) {
    case 1: heap = malloc(16), heap[4] = 1, free(heap); break;
    case 2: heap = malloc(16), unused = heap[4], free(heap); break;
    case 3: unused = stack[four]; break;
    case 4: stack[four] = 1; break;
    case 5: heap = malloc(16), free(heap), unused = *heap; break;
    case 6: heap = malloc(16), free(heap), free(heap); break;
    case 7: { int inner = 1; pointer = &inner; } result = *pointer; break;
    case 8: global[four] = 1; break;
    case 9: unused = constant[four]; break;
    case 10: unused = *pointer; break;
    case 11: memset(text, 0, 9); break;
    case 12: heap = malloc(8), memcpy(heap, "0123456789", 10), free(heap); break;
    case 13: heap = malloc(8), memset(heap, 'a', 8), unused = strlen((char *)heap), free(heap); break;
    case 14: result = *local_address(); break;
    case 15: { struct pair *half = calloc(1, 4), copy = *half; result = copy.a; } break;
    case 16: heap = calloc(4, 4), unused = heap[four], result = four > 4 ? unused : 0; break;
    case 17: unused = 4, result = constant[unused]; break;
    case 18: heap = calloc(4, 4), item(heap, 4), free(heap); break;
    case 19: heap = calloc(4, 4), heap[4] = heap[4] + 0 * four, free(heap); break;
    case 20: { int narrow; *(long *)&narrow = 0, result = narrow; } break;
    default: puts("20");
    }
}
