// Print the two limits of quantised inference on all of this machine's cores: the rate of integer products, and the
// rate of reading memory. Each is the best of five timings. It needs AVX2, and uses AVX-512 VNNI where the host has it.
#ifndef __AVX2__
#error "the peak rates need an x86 processor with AVX2"
#endif

#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// The products are in assembly so that the compiler cannot remove them.
#ifdef __AVX512VNNI__
typedef __m512i vector;
#define DOT(sum) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(bytes))
#else
typedef __m256i vector;
#define DOT(sum) __asm__ volatile("vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(bytes) : "xmm15")
#endif

static const long MEMORY_BYTES = 1L << 30, HUGE_PAGE_BYTES = 1L << 21;

// Twelve independent sums hide the latency of a product. Each byte counts as a multiplication and an addition.
static double integer_operations_per_s(vector bytes) {
    const long iterations = 50000000;
    double start = omp_get_wtime();
#pragma omp parallel firstprivate(bytes)
    {
        vector a = {0}, b = a, c = a, d = a, e = a, f = a, g = a, h = a, i = a, j = a, k = a, l = a;
        for (long iteration = 0; iteration < iterations; iteration++) {
            DOT(a); DOT(b); DOT(c); DOT(d); DOT(e); DOT(f); DOT(g); DOT(h); DOT(i); DOT(j); DOT(k); DOT(l);
        }
    }
    return 12.0 * iterations * 2 * sizeof(vector) * omp_get_max_threads() / (omp_get_wtime() - start);
}

// Each thread reads four streams at once.
static double read_bytes_per_s(const vector *memory) {
    const long quarter = MEMORY_BYTES / 4 / sizeof(vector);
    double start = omp_get_wtime();
#pragma omp parallel for
    for (long at = 0; at < quarter; at++) {
        vector sum = memory[at] + memory[at + quarter] + memory[at + 2 * quarter] + memory[at + 3 * quarter];
        __asm__ volatile("" : : "v"(sum));
    }
    return MEMORY_BYTES / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
    vector *memory = aligned_alloc(HUGE_PAGE_BYTES, MEMORY_BYTES);
    if (!memory) {
        perror("cannot allocate 1 GiB");
        return 1;
    }
    madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE);
    memset(memory, 1, MEMORY_BYTES);
    double integer_rate = 0, read_rate = 0;
    for (int timing = 0; timing < 5; timing++) {
        integer_rate = larger(integer_rate, integer_operations_per_s(memory[0]));
        read_rate = larger(read_rate, read_bytes_per_s(memory));
    }
    printf("{\"peak.integer_gop_per_s\": %.1f, \"peak.read_gb_per_s\": %.2f}\n", integer_rate / 1e9, read_rate / 1e9);
}
