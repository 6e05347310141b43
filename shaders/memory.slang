// The one way that kernels reach device memory. Loads fetch whole 32-bit words and pick elements out of them,
// so reading narrow types needs no optional feature. Every buffer is aligned and padded to 256 bytes.

typealias Memory = uint*;

struct Words<let COUNT : int> {
    uint at[COUNT];
}

Words<COUNT> zeroWords<let COUNT : int>() {
    Words<COUNT> words;
    [ForceUnroll] for (int i = 0; i < COUNT; i++)
        words.at[i] = 0;
    return words;
}

// Words `chunk * COUNT` and up. COUNT is 1, 2 or a multiple of 4.
Words<COUNT> loadWords<let COUNT : int>(Memory memory, uint chunk) {
    Words<COUNT> words;
    if (COUNT == 1) {
        words.at[0] = memory[chunk];
    } else if (COUNT == 2) {
        uint2 pair = loadAligned<8>((uint2*)memory + chunk);
        [ForceUnroll] for (int i = 0; i < COUNT; i++)
            words.at[i] = pair[i % 2];
    } else {
        [ForceUnroll] for (int part = 0; part < COUNT / 4; part++) {
            uint4 quad = loadAligned<16>((uint4*)memory + (chunk * (COUNT / 4) + part));
            [ForceUnroll] for (int i = 0; i < 4; i++)
                words.at[part * 4 + i] = quad[i];
        }
    }
    return words;
}

void storeWords<let COUNT : int>(Memory memory, uint chunk, Words<COUNT> words) {
    if (COUNT == 1) {
        memory[chunk] = words.at[0];
    } else if (COUNT == 2) {
        storeAligned<8>((uint2*)memory + chunk, uint2(words.at[0], words.at[1 % COUNT]));
    } else {
        [ForceUnroll] for (int part = 0; part < COUNT / 4; part++) {
            uint4 quad;
            [ForceUnroll] for (int i = 0; i < 4; i++)
                quad[i] = words.at[part * 4 + i];
            storeAligned<16>((uint4*)memory + (chunk * (COUNT / 4) + part), quad);
        }
    }
}

void store16(Memory memory, uint offset, uint bits) { ((uint16_t*)memory)[offset] = uint16_t(bits); }
void store8(Memory memory, uint offset, uint bits) { ((uint8_t*)memory)[offset] = uint8_t(bits); }

uint4 asQuad(Words<4> words) { return uint4(words.at[0], words.at[1], words.at[2], words.at[3]); }

// The element at `position`, in the low bits. Higher bits are left for the decoder to ignore.
uint field<let BITS : int, let COUNT : int>(Words<COUNT> words, int position) {
    return words.at[COUNT == 1 ? 0 : position / (32 / BITS)] >> (position % (32 / BITS) * BITS);
}

// `words` starts as zero, and `bits` has nothing above BITS.
void setField<let BITS : int, let COUNT : int>(inout Words<COUNT> words, int position, uint bits) {
    words.at[position / (32 / BITS)] |= bits << (position % (32 / BITS) * BITS);
}

// The largest code wins, so the error that a call raises does not depend on timing.
void reportError(Memory memory, uint code) { InterlockedMax(memory[0], code); }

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

// Passing sums between the workgroups of one dispatch, under the Vulkan memory model.

void publish(Memory memory, uint quad, float4 value) {
    storeCoherent<16, MemoryScope.QueueFamily>((float4*)memory + quad, value);
}

float4 readPublished(Memory memory, uint quad) {
    return loadCoherent<16, MemoryScope.QueueFamily>((float4*)memory + quad);
}

void synchronizePublished() {
    spirv_asm { OpControlBarrier Workgroup Workgroup AcquireRelease|UniformMemory|WorkgroupMemory|MakeAvailable|MakeVisible };
}

// How many arrived before. The last of `expected` puts the counter back to zero.
uint countArrival(Memory counters, uint index, uint expected) {
    Memory counter = counters + index;
    uint earlier = spirv_asm {
        result:$$uint = OpAtomicIIncrement $counter QueueFamily AcquireRelease|UniformMemory
    };
    if (earlier == expected - 1)
        counters[index] = 0;
    return earlier;
}
