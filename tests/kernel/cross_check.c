/* Holds every CPU path's CRC against a bit-by-bit one, and names the paths. See aarch64.py. */
#include <stdio.h>
#include <stdlib.h>

#include "cpu.h"

enum { LONGEST = 20000 };

int main(void) {
    static uint8_t data[LONGEST + 8];
    CpuPath paths[MAX_CPU_PATHS];
    int count = list_cpu_paths(paths);
    for (size_t i = 0; i < sizeof data; i++) data[i] = rand();
    for (int path = 0; path < count; path++) {
        if (~paths[path].crc32c(~0u, (const uint8_t *)"123456789", 9) != 0xe3069283) return 1;
        for (int start = 0; start < 8; start += 3) {
            uint32_t initial = rand(), right = initial;
            for (size_t length = 0; length < LONGEST; length++) {
                if (paths[path].crc32c(initial, data + start, length) != right) {
                    fprintf(stderr, "%s is wrong for %zu bytes at %d\n", paths[path].name, length, start);
                    return 1;
                }
                right ^= data[start + length];
                for (int bit = 0; bit < 8; bit++) right = right >> 1 ^ (right & 1 ? 0x82f63b78 : 0);
            }
        }
        puts(paths[path].name);
    }
    return 0;
}
