// memory.slang for a driver that has only bound buffers and 32-bit accesses.

__exported import words;

typealias Memory = RWByteAddressBuffer;

Words<COUNT> loadWords<let COUNT : int>(Memory memory, uint chunk) {
    Words<COUNT> words;
    [ForceUnroll] for (int i = 0; i < COUNT; i++)
        words.at[i] = memory.Load(4 * (chunk * COUNT + i));
    return words;
}

void storeWords<let COUNT : int>(Memory memory, uint chunk, Words<COUNT> words) {
    [ForceUnroll] for (int i = 0; i < COUNT; i++)
        memory.Store(4 * (chunk * COUNT + i), words.at[i]);
}

// Other threads may own the rest of the word.
void storePart(Memory memory, uint byte, uint mask, uint bits) {
    memory.InterlockedAnd(byte & ~3u, ~(mask << byte % 4 * 8));
    memory.InterlockedOr(byte & ~3u, bits << byte % 4 * 8);
}

void store16(Memory memory, uint offset, uint bits) { storePart(memory, 2 * offset, 0xFFFF, bits); }
void store8(Memory memory, uint offset, uint bits) { storePart(memory, offset, 0xFF, bits); }

void reportError(Memory memory, uint code) { memory.InterlockedMax(0, code); }
