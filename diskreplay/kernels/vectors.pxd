from libc.stdint cimport int32_t, int64_t, uint8_t

ctypedef float* Float32s

cdef extern from "vectors.h" nogil:
    enum: SPAN, TILE
    void yuv_lines(uint8_t* rgb, uint8_t* y, uint8_t* u, uint8_t* v, int64_t width)
    void rgb_lines(
        uint8_t* y, int64_t y_step, uint8_t* u, uint8_t* v, uint8_t* rgb, int lines, int64_t width
    )
    int32_t byte_square(uint8_t* row, int64_t count)
    void add_byte_products(uint8_t** lefts, uint8_t** rights, int64_t lo, int64_t hi, int64_t* dots)
    double squared_distance(void* a, int a_bytes, void* b, int b_bytes, int64_t width)
    double centre_row(void* row, int item_bytes, double* centre, float* out, int64_t width)

ctypedef uint8_t* TileRows[TILE]
ctypedef int64_t TileDots[TILE * TILE]

cdef struct Matrix:
    uint8_t* data
    int64_t count, width
    int item_bytes
