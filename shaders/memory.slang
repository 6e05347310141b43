// The one way that kernels reach device memory: by address. Every buffer is aligned and padded to 256 bytes.

__exported import words;

typealias Memory = uint*;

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

// The largest code wins, so the error that a call raises does not depend on timing.
void reportError(Memory memory, uint code) { InterlockedMax(memory[0], code); }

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
