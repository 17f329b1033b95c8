/* What Cython cannot say: CPU instructions, threads without Python, and the checked build. */

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef DISKREPLAY_CHECKED
#define require(holds) \
    ((holds) ? (void)0 : (fprintf(stderr, "%s:%d: out of bounds\n", __FILE__, __LINE__), abort()))
#else
#define require(holds) ((void)0)
#endif

#define prefetch(address) __builtin_prefetch(address)

/* The build is for the baseline CPU, so the CRC instruction is looked for at run time. */
#if defined(__x86_64__)
#define CRC_TARGET __attribute__((target("sse4.2")))
#define crc_word(crc, word) __builtin_ia32_crc32di(crc, word)
#define has_crc_instruction() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__)
#define CRC_TARGET
static inline uint32_t crc_word(uint32_t crc, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}
#ifdef __linux__
#include <sys/auxv.h>
#define has_crc_instruction() ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0)
#else
#define has_crc_instruction() 1
#endif
#else
#define CRC_TARGET
#define crc_word(crc, word) 0
#define has_crc_instruction() 0
#endif

static inline uint64_t load(const void *source, size_t size) {
    uint64_t value = 0;
    memcpy(&value, source, size);
    return value;
}

static inline void store(void *target, uint64_t value, size_t size) {
    memcpy(target, &value, size);
}

/* Of 8 bytes by 8: swap the far corners of squares with sides of 8, then 4, then 2. */
static inline void transpose_square(
    const uint8_t *source, int64_t source_step, uint8_t *target, int64_t target_step
) {
    uint64_t rows[8], mask = 0xFFFFFFFF;
    _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) rows[k] = load(source + k * source_step, 8);
    _Pragma("GCC unroll 3") for (int apart = 4; apart; apart /= 2, mask ^= mask << 8 * apart)
        _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++)
            if (!(k & apart)) {
                uint64_t differing = (rows[k] >> 8 * apart ^ rows[k + apart]) & mask;
                rows[k] ^= differing << 8 * apart;
                rows[k + apart] ^= differing;
            }
    _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) store(target + k * target_step, rows[k], 8);
}

CRC_TARGET static inline uint32_t crc32c(const uint8_t *bytes, int64_t size) {
    uint64_t crc = 0xFFFFFFFF;
    int64_t at = 0, words = has_crc_instruction() ? size & ~7 : 0;
    for (; at < words; at += 8) crc = crc_word(crc, load(bytes + at, 8));
    for (; at < size; at++) {
        crc ^= bytes[at];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78;
    }
    return (uint32_t)~crc;
}

#define MOST_THREADS 8

typedef void (*Work)(void *job, int64_t thread, int64_t lo, int64_t hi);
typedef struct { Work work; void *job; int64_t count, piece, next, threads; } Crew;

static inline void *take_pieces(void *given) {
    Crew *crew = (Crew *)given;
    int64_t lo, thread = __atomic_fetch_add(&crew->threads, 1, __ATOMIC_RELAXED);
    while ((lo = __atomic_fetch_add(&crew->next, crew->piece, __ATOMIC_RELAXED)) < crew->count)
        crew->work(crew->job, thread, lo, crew->count - lo < crew->piece ? crew->count : lo + crew->piece);
    return NULL;
}

/* Share `count` items among some threads, this one included. None outlives the call, so a fork
   has none to miss. */
static inline void in_parallel(Work work, void *job, int64_t count, int64_t threads) {
    Crew crew = {work, job, count, threads > 1 ? count / (16 * threads) + 1 : count + 1, 0, 0};
    pthread_t helpers[MOST_THREADS];
    int started = 0;
    while (started + 1 < threads && started + 1 < MOST_THREADS
           && !pthread_create(&helpers[started], NULL, take_pieces, &crew))
        started++;
    take_pieces(&crew);
    while (started) pthread_join(helpers[--started], NULL);
}
