/* Records which code of one binary runs. Each binary links its own copy.
 *
 * The marks are bytes in two shared files that are named after the binary's build id, so a crash loses none, and forks
 * and children add to the same. ID.blocks has one for each 4 bytes of code, and lasts the run. ID.regions has one for
 * each 16, and the worker clears it after each test. System calls are made directly, past the sanitizers. */
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { BYTES_PER_BLOCK = 4, BYTES_PER_REGION = 16, MAX_PATH = 1024, MAX_ID = 64 };

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden"))); /* The binary's first byte in memory. */
static unsigned char *blocks, *regions;
static size_t code_end;
static char path[MAX_PATH + 2 * MAX_ID + 16];

/* A needless write would make threads contend for the cache line. The usual path takes no jump. */
static inline void mark(unsigned char *byte) {
    if (__builtin_expect(!*byte, 0)) *byte = 1;
}

__attribute__((aligned(64))) void __sanitizer_cov_trace_pc(void) {
    size_t offset = (const char *)__builtin_return_address(0) - (const char *)&__ehdr_start;
    if (__builtin_expect(offset >= code_end, 0)) return;
    mark(&blocks[offset / BYTES_PER_BLOCK]);
    mark(&regions[offset / BYTES_PER_REGION]);
}

static char *append(char *end, const char *text) {
    while (*text && end < path + sizeof path - 1) *end++ = *text++;
    *end = 0;
    return end;
}

static char *append_build_id(char *end, const char *notes, size_t size) {
    for (const char *at = notes; at < notes + size;) {
        const ElfW(Nhdr) *note = (const void *)at;
        const unsigned char *id = (const unsigned char *)(note + 1) + (note->n_namesz + 3) / 4 * 4;
        for (size_t i = 0; note->n_type == NT_GNU_BUILD_ID && i < note->n_descsz && i < MAX_ID; i++)
            end = append(end, (char[]){"0123456789abcdef"[id[i] >> 4], "0123456789abcdef"[id[i] & 15], 0});
        at = (const char *)id + (note->n_descsz + 3) / 4 * 4;
    }
    return end;
}

static unsigned char *map_file(char *end, const char *suffix, size_t size) {
    append(end, suffix);
    long fd = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return MAP_FAILED;
    /* On a full disk, a write to a hole in the file would raise SIGBUS in the project's code. */
    int sized = !syscall(SYS_fallocate, fd, 0, 0L, size) || (errno == EOPNOTSUPP && !syscall(SYS_ftruncate, fd, size));
    long marks = sized ? syscall(SYS_mmap, 0L, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L) : (long)MAP_FAILED;
    syscall(SYS_close, fd);
    return (unsigned char *)marks;
}

static void start(void) {
    const char *folder = getenv("PYTEST_SANITIZE_COVERAGE"), *image = (const char *)&__ehdr_start;
    if (!folder) return;
    int saved_errno = errno;
    char *end = append(append(path, folder), "/");
    syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
    const ElfW(Phdr) *segments = (const void *)(image + __ehdr_start.e_phoff);
    size_t base = 0, size = 0;
    for (const ElfW(Phdr) *each = segments; each < segments + __ehdr_start.e_phnum; each++) {
        if (each->p_type == PT_LOAD && !each->p_offset) base = each->p_vaddr;
        if (each->p_type == PT_LOAD && each->p_flags & PF_X) size = each->p_vaddr + each->p_memsz - base;
        if (each->p_type == PT_NOTE) end = append_build_id(end, image + each->p_vaddr - base, each->p_filesz);
    }
    blocks = map_file(end, ".blocks", size / BYTES_PER_BLOCK + 1);
    regions = map_file(end, ".regions", size / BYTES_PER_REGION + 1);
    if (blocks != MAP_FAILED && regions != MAP_FAILED) code_end = size;
    errno = saved_errno;
}

/* Before every constructor of the project, and after those of the sanitizers. */
__attribute__((used, section(".init_array.00100"))) static void (*const constructor)(void) = start;
