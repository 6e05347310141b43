// Elements as they lie in 32-bit words. Loads fetch whole words and pick elements out of them, so reading narrow
// types needs no optional feature.

struct Words<let COUNT : int> {
    uint at[COUNT];
}

Words<COUNT> zeroWords<let COUNT : int>() {
    Words<COUNT> words;
    [ForceUnroll] for (int i = 0; i < COUNT; i++)
        words.at[i] = 0;
    return words;
}

Words<COUNT> keptIf<let COUNT : int>(bool wanted, Words<COUNT> words) {
    [ForceUnroll] for (int i = 0; i < COUNT; i++)
        words.at[i] = select(wanted, words.at[i], 0u);
    return words;
}

uint4 asQuad(Words<4> words) { return uint4(words.at[0], words.at[1], words.at[2], words.at[3]); }

// The element at `position`, in the low bits. Higher bits are left for the decoder to ignore.
uint field<let BITS : int, let COUNT : int>(Words<COUNT> words, int position) {
    return words.at[COUNT == 1 ? 0 : position / (32 / BITS)] >> (position % (32 / BITS) * BITS);
}

// `words` starts as zero, and `bits` has nothing above BITS.
void setField<let BITS : int, let COUNT : int>(inout Words<COUNT> words, int position, uint bits) {
    words.at[position / (32 / BITS)] |= bits << (position % (32 / BITS) * BITS);
}

float decode_float32(uint bits) { return asfloat(bits); }
float decode_float16(uint bits) { return unpackHalf2x16ToFloat(bits).x; }
float decode_bfloat16(uint bits) { return asfloat(bits << 16); }
int64_t decode_int64(uint low, uint high) { return int64_t(uint64_t(high) << 32 | low); }
int decode_int32(uint bits) { return int(bits); }
int decode_int16(uint bits) { return int(bits << 16) >> 16; }
int decode_int8(uint bits) { return int(bits << 24) >> 24; }
int decode_uint8(uint bits) { return int(bits & 0xFF); }
bool decode_bool(uint bits) { return (bits & 0xFF) != 0; }

uint encode_float32(float value) { return asuint(value); }
uint encode_float16(float value) { return packHalf2x16(float2(value, 0.0)); }
uint encode_bfloat16(float value) { return asuint(value) >> 16; }
uint encode_int32(int value) { return uint(value); }
uint encode_int16(int value) { return uint(value) & 0xFFFF; }
uint encode_int8(int value) { return uint(value) & 0xFF; }
uint encode_uint8(int value) { return uint(value) & 0xFF; }
uint encode_bool(bool value) { return value ? 1 : 0; }
