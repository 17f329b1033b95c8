/* The loops whose speed follows the width of the CPU's vectors. Every width gives the same bits. */

#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
/* The build is for the baseline CPU. On x86-64 a loop is also compiled for wider vectors, and each
   call takes the widest that the CPU has. ARM's baseline already has all that these loops use. */
#if defined(__x86_64__)
#include <immintrin.h>
#define has(feature) __builtin_cpu_supports(feature)
#define has_avx512() (has("avx512bw") && has("avx512vl"))
#define AVX2 static inline __attribute__((target("avx2")))
#define AVX512 static inline __attribute__((target("avx512bw,avx512vl")))
#define VNNI static inline __attribute__((target("avx512bw,avx512vl,avx512vnni")))
#define WIDEST(result, name, parameters, ...) \
    INLINE result name##_loop parameters; \
    AVX2 result name##_avx2 parameters { return name##_loop(__VA_ARGS__); } \
    AVX512 result name##_avx512 parameters { return name##_loop(__VA_ARGS__); } \
    static inline result name parameters { \
        if (has_avx512()) return name##_avx512(__VA_ARGS__); \
        return has("avx2") ? name##_avx2(__VA_ARGS__) : name##_loop(__VA_ARGS__); \
    } \
    INLINE result name##_loop parameters
#else
#define WIDEST(result, name, parameters, ...) static inline result name parameters
#endif

typedef const uint8_t *restrict In;
typedef uint8_t *restrict Out;

/* Pairs of lines of a picture. They go in blocks of one size, of which the last may overlap the
   one before, so that no pixel is left to a scalar loop. */

enum { BLOCK = 64 };
#define IN_BLOCKS(width, call) \
    if (width < BLOCK) { const int64_t x = 0, count = width; call; } \
    else for (int64_t next = 0; next < width; next += BLOCK) { \
        const int64_t x = next + BLOCK < width ? next : width - BLOCK, count = BLOCK; \
        call; \
    }

/* It also adds the line's colours to `sums`. The weights are split into bytes, for 16-bit sums. */
INLINE void luma_block(In rgb, Out y, uint16_t sums[restrict 3][BLOCK], int is_top, int64_t count) {
    for (int64_t x = 0; x < count; x++) {
        uint16_t r = rgb[3 * x], g = rgb[3 * x + 1], b = rgb[3 * x + 2];
        uint16_t low = 111 * r + 68 * g + 68 * b, high = 16 * r + 32 * g + 6 * b + 1056;
        y[x] = (uint16_t)(high + (low >> 8)) >> 6; /* (4207 r + 8260 g + 1604 b + 270336) >> 14 */
        sums[0][x] = is_top ? r : sums[0][x] + r;
        sums[1][x] = is_top ? g : sums[1][x] + g;
        sums[2][x] = is_top ? b : sums[2][x] + b;
    }
}

/* A square of four pixels shares its mean colour. */
INLINE void yuv_block(In rgb, Out y, Out u, Out v, int64_t width, int64_t count) {
    uint16_t sums[3][BLOCK];
    luma_block(rgb, y, sums, 1, count);
    luma_block(rgb + 3 * width, y + width, sums, 0, count);
    for (int64_t x = 0; x < count / 2; x++) {
        int16_t r = sums[0][2 * x] + sums[0][2 * x + 1], g = sums[1][2 * x] + sums[1][2 * x + 1];
        int16_t b = sums[2][2 * x] + sums[2][2 * x + 1];
        u[x] = (8421376 + 7196 * b - 2428 * r - 4768 * g) >> 16;
        v[x] = (8421376 + 7196 * r - 6026 * g - 1170 * b) >> 16;
    }
}

WIDEST(void, yuv_lines, (In rgb, Out y, Out u, Out v, int64_t width), rgb, y, u, v, width) {
    IN_BLOCKS(width, yuv_block(rgb + 3 * x, y + x, u + x / 2, v + x / 2, width, count))
}

INLINE uint8_t clipped(int32_t value) {
    value = value < 0 ? 0 : value;
    return value > 255 ? 255 : value;
}

/* Each square's colour is spread over its columns first, so that the main loop can be vectorized. */
INLINE void rgb_block(In y, int64_t y_step, In u, In v, Out rgb, int64_t rgb_step, int lines,
                      int64_t count) {
    const int32_t black = 8192 - 19077 * 16; /* Luma begins at 16, and results are rounded. */
    int32_t reds[BLOCK], greens[BLOCK], blues[BLOCK];
    for (int64_t x = 0; x < count / 2; x++) {
        int16_t cb = u[x] - 128, cr = v[x] - 128;
        reds[2 * x] = reds[2 * x + 1] = 26149 * cr + black;
        greens[2 * x] = greens[2 * x + 1] = -6419 * cb - 13320 * cr + black;
        blues[2 * x] = blues[2 * x + 1] = 33050 * cb + black;
    }
    for (; lines--; y += y_step, rgb += rgb_step)
        for (int64_t x = 0; x < count; x++) {
            int32_t light = 19077 * y[x];
            rgb[3 * x] = clipped((light + reds[x]) >> 14);
            rgb[3 * x + 1] = clipped((light + greens[x]) >> 14);
            rgb[3 * x + 2] = clipped((light + blues[x]) >> 14);
        }
}

WIDEST(void, rgb_lines, (In y, int64_t y_step, In u, In v, Out rgb, int lines, int64_t width),
       y, y_step, u, v, rgb, lines, width) {
    IN_BLOCKS(width, rgb_block(y + x, y_step, u + x / 2, v + x / 2, rgb + 3 * x, 3 * width, lines, count))
}

/* Products of rows of bytes. At most SPAN of them are summed at once, which fits in an int32. */

enum { SPAN = 1 << 15, TILE = 4 };
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; i++)
#define TILES uint8_t *const *lefts, uint8_t *const *rights, int64_t lo, int64_t hi, int64_t *dots

WIDEST(int32_t, byte_square, (In row, int64_t count), row, count) {
    int32_t sum = 0;
    for (int64_t k = 0; k < count; k++) sum += (int16_t)row[k] * (int16_t)row[k];
    return sum;
}

static inline void add_products_loop(TILES) {
    int32_t sums[TILE * TILE] = {0};
    for (int64_t k = lo; k < hi; k++)
        EACH(i, TILE * TILE) sums[i] += (int16_t)lefts[i / TILE][k] * (int16_t)rights[i % TILE][k];
    EACH(i, TILE * TILE) dots[i] += sums[i];
}

#if defined(__x86_64__)
/* GCC does not find the paired multiply-adds by itself, and takes three times as long. Sums have
   types with 32-bit lanes, as it keeps those of the instructions' own types in memory. */
typedef int32_t Sums8 __attribute__((vector_size(32)));
typedef int32_t Sums16 __attribute__((vector_size(64)));

#define ADD_PRODUCTS(Sums, widen, paired_products) { \
    const int lanes = sizeof(Sums) / 4; \
    Sums sums[TILE * TILE] = {0}; \
    for (; lo + 2 * lanes <= hi; lo += 2 * lanes) \
        EACH(i, TILE * TILE) \
            sums[i] += (Sums)paired_products(widen(lefts[i / TILE] + lo), widen(rights[i % TILE] + lo)); \
    EACH(i, TILE * TILE) { \
        Sums sum = sums[i]; \
        int32_t total = 0; \
        for (int lane = 0; lane < lanes; lane++) total += sum[lane]; \
        dots[i] += total; \
    } \
    if (lo < hi) add_products_loop(lefts, rights, lo, hi, dots); \
}
#define widen_16(bytes) _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(bytes)))
#define widen_32(bytes) _mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)(bytes)))
AVX2 void add_products_avx2(TILES) ADD_PRODUCTS(Sums8, widen_16, _mm256_madd_epi16)
AVX512 void add_products_avx512(TILES) ADD_PRODUCTS(Sums16, widen_32, _mm512_madd_epi16)

/* This instruction takes one side as signed, so 128 is taken from the rights and made up for. */
#define add_fours(sums, left, right) sums = (Sums16)_mm512_dpbusd_epi32((__m512i)sums, left, right)
VNNI void add_products_vnni(TILES) {
    Sums16 sums[TILE * TILE] = {0}, lacks[TILE] = {0};
    const __m512i least = _mm512_set1_epi8(-128);
    for (; lo < hi; lo += 64) {
        __mmask64 used = hi - lo < 64 ? (1ULL << (hi - lo)) - 1 : ~0ULL;
        __m512i signed_rights[TILE];
        EACH(j, TILE) signed_rights[j] = _mm512_maskz_loadu_epi8(used, rights[j] + lo) ^ least;
        EACH(i, TILE) {
            __m512i left = _mm512_maskz_loadu_epi8(used, lefts[i] + lo);
            add_fours(lacks[i], left, least);
            EACH(j, TILE) add_fours(sums[i * TILE + j], left, signed_rights[j]);
        }
    }
    EACH(i, TILE * TILE) dots[i] += _mm512_reduce_add_epi32((__m512i)(sums[i] - lacks[i / TILE]));
}
#endif

/* Add each of TILE lefts times each of TILE rights to `dots`. A load serves several products. */
static inline void add_byte_products(TILES) {
#if defined(__x86_64__)
    if (hi - lo >= 32 && has_avx512())
        return (has("avx512vnni") ? add_products_vnni : add_products_avx512)(lefts, rights, lo, hi, dots);
    if (hi - lo >= 16 && has("avx2")) return add_products_avx2(lefts, rights, lo, hi, dots);
#endif
    add_products_loop(lefts, rights, lo, hi, dots);
}

/* Squared distances in float64. The order of the sums is spelled out, as it decides the rounding:
   in 32 lanes while the values last, then in 4, then one by one. */

INLINE double value_at(const void *row, int item_bytes, int64_t k) {
    if (item_bytes == 1) return ((const uint8_t *)row)[k];
    return item_bytes == 4 ? ((const float *)row)[k] : ((const double *)row)[k];
}

typedef struct { const void *a, *b; int a_bytes, b_bytes; float *gaps; /* Or NULL. */ } Pair;

INLINE double squared_gap(Pair rows, int64_t k) {
    double gap = value_at(rows.a, rows.a_bytes, k) - value_at(rows.b, rows.b_bytes, k);
    if (rows.gaps) rows.gaps[k] = gap;
    return gap * gap;
}

INLINE double sum_of_squares(Pair rows, int64_t width) {
    double few[8] = {0}, total;
    int64_t k = 0;
    if (width >= 32) {
        double many[32] = {0};
        for (; k + 32 <= width; k += 32)
            for (int i = 0; i < 32; i++) many[i] += squared_gap(rows, k + i);
        for (int i = 0; i < 8; i++) few[i] = many[i] + many[i + 8] + many[i + 16] + many[i + 24];
        for (int i = 0; i < 4; i++) few[i] += few[i + 4];
    }
    double four[4] = {(few[0] + few[2]) + (few[1] + few[3])};
    for (; k + 4 <= width; k += 4)
        for (int i = 0; i < 4; i++) four[i] += squared_gap(rows, k + i);
    for (total = (four[0] + four[2]) + (four[1] + four[3]); k < width; k++)
        total += squared_gap(rows, k);
    return total;
}

/* Items of 1, 4 and 8 bytes are uint8, float32 and float64. Each pair gets its own loop. */
INLINE double for_types(const void *a, int a_bytes, const void *b, int b_bytes, float *gaps,
                        int64_t width) {
    if (a_bytes == 1) return sum_of_squares((Pair){a, b, 1, b_bytes, gaps}, width);
    if (a_bytes == 4) return sum_of_squares((Pair){a, b, 4, b_bytes, gaps}, width);
    return sum_of_squares((Pair){a, b, 8, b_bytes, gaps}, width);
}

WIDEST(double, squared_distance,
       (const void *a, int a_bytes, const void *b, int b_bytes, int64_t width),
       a, a_bytes, b, b_bytes, width) {
    if (b_bytes == 1) return for_types(a, a_bytes, b, 1, NULL, width);
    if (b_bytes == 4) return for_types(a, a_bytes, b, 4, NULL, width);
    return for_types(a, a_bytes, b, 8, NULL, width);
}

/* Write the row less the centre to `out`, and return its squared norm. */
WIDEST(double, centre_row,
       (const void *restrict row, int item_bytes, const double *centre, float *restrict out, int64_t width),
       row, item_bytes, centre, out, width) {
    return out ? for_types(row, item_bytes, centre, 8, out, width) : 0;
}
