/* The high word of a product, from 16-bit pieces: a 64-bit product would call the library. */
static QP_INLINE int32_t qp_high_word(int32_t a, int32_t b) {
#ifdef __GNUC__
    if (__builtin_constant_p(a == (int16_t)a) && a == (int16_t)a) {
        return (a * (b >> 16) + (a * (int32_t)(uint16_t)b >> 16)) >> 16;
    }
#endif
    const uint32_t a0 = (uint16_t)a, b0 = (uint16_t)b;
    const int32_t a1 = a >> 16, b1 = b >> 16;
    const int32_t first = a1 * (int32_t)b0 + (int32_t)(a0 * b0 >> 16);
    const int32_t second = (int32_t)a0 * b1 + (uint16_t)first;
    return a1 * b1 + (first >> 16) + (second >> 16);
}

/* Bits `shift` and up of a two-word number. */
static QP_INLINE uint32_t qp_extract(int32_t high, uint32_t low, int shift) {
    if (shift >= 32) return (uint32_t)(high >> (shift - 32));
    return (uint32_t)high << 1 << (31 - shift) | low >> shift;
}

static QP_INLINE int32_t qp_mul_shift(int32_t a, int32_t b, int shift) {
    const int32_t high = qp_high_word(a, b);
    const uint32_t low = (uint32_t)a * (uint32_t)b;
    return (int32_t)(qp_extract(high, low, shift) + (qp_extract(high, low, shift - 1) & 1));
}

/* `x` has up to 48 bits if `multiplier` has 15, so the product always fits two words. */
static int32_t qp_rescale(
    int64_t x, int32_t multiplier, int shift, int32_t zero_point, int32_t low, int32_t high
) {
    const int32_t x0 = (int32_t)x;
    const uint32_t x1 = (uint32_t)(x >> 32) + (x0 < 0);
    const int32_t top = (int32_t)((uint32_t)qp_high_word(x0, multiplier) + x1 * (uint32_t)multiplier);
    const uint32_t bottom = (uint32_t)x0 * (uint32_t)multiplier;
    const uint32_t above = (uint32_t)(top >> qp_min(shift, 31));
    int64_t y = (int64_t)((uint64_t)above << 32 | qp_extract(top, bottom, shift));
    y += (int64_t)(qp_extract(top, bottom, shift - 1) & 1) + zero_point;
    return y < low ? low : y > high ? high : (int32_t)y;
}

static QP_INLINE int32_t qp_saturate(int32_t x, int bits) {
    const int32_t most = (1 << (bits - 1)) - 1;
    return x == (bits == 8 ? (int8_t)x : (int16_t)x) ? x : (x >> 31) ^ most;
}
