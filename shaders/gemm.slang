// Tiled matrix product: out[m, n] = sum over k of left[m, k] * right[n, k]. Convolution differs only in its loaders.
//
// A workgroup owns a TILE_M x TILE_N tile and walks k in steps of CHUNKS chunks of 16 bytes. Each step goes from
// memory to registers (PREFETCH steps ahead), then to shared memory, one padded row a line, left above right.
// SLICES groups of threads divide each step between them. SPLITS workgroups divide the steps: see split_k.slang.
//
// Generated: tileBatch(group), tileRow(group), tileColumn(group), stepCount(), loadLeft and loadRight(batch, line,
// step, chunk), which give zero past the edges, and write(batch, row, quad, sums), which applies the epilogue.

static const int PITCH = CHUNKS + 1;
static const int BUFFER_SIZE = (TILE_M + TILE_N) * PITCH;
static const int LEFT_LOADS = (TILE_M * CHUNKS + THREADS - 1) / THREADS;
static const int RIGHT_LOADS = (TILE_N * CHUNKS + THREADS - 1) / THREADS;

// Holds the operands, and afterwards the sums on their way to the epilogue.
groupshared uint4 shared[SHARED_CHUNKS];

struct Tile {
    int group, batch, row, column;
}

#include "prologue.slang"
#include "split_k.slang"
#if COOPERATIVE
#include "gemm_cooperative.slang"
#else
#include "gemm_registers.slang"
#endif

// The line and the chunk of a thread's load. Threads run along whichever way the operand lies in memory.
int2 place(int turn, int thread, int lines, bool alongLines) {
    uint slot = turn * THREADS + thread;
    return alongLines ? int2(slot % lines, slot / lines) : int2(slot / CHUNKS, slot % CHUNKS);
}

bool hasLoad(int turn, int thread, int lines) {
    return (turn + 1) * THREADS <= lines * CHUNKS || turn * THREADS + thread < lines * CHUNKS;
}

struct Step {
    uint4 left[LEFT_LOADS];
    uint4 right[RIGHT_LOADS];

    [mutating] void fetch(Tile tile, int step, int thread) {
        [ForceUnroll] for (int turn = 0; turn < RIGHT_LOADS; turn++) {
            int2 at = place(turn, thread, TILE_N, RIGHT_ALONG_LINES);
            if (hasLoad(turn, thread, TILE_N))
                right[turn] = loadRight(tile.batch, tile.column + at.x, step, at.y);
        }
        [ForceUnroll] for (int turn = 0; turn < LEFT_LOADS; turn++) {
            int2 at = place(turn, thread, TILE_M, LEFT_ALONG_LINES);
            if (hasLoad(turn, thread, TILE_M))
                left[turn] = loadLeft(tile.batch, tile.row + at.x, step, at.y);
        }
    }

    void share(int buffer, int thread) {
        [ForceUnroll] for (int turn = 0; turn < RIGHT_LOADS; turn++) {
            int2 at = place(turn, thread, TILE_N, RIGHT_ALONG_LINES);
            if (hasLoad(turn, thread, TILE_N))
                shared[buffer + (TILE_M + sharedColumn(at.x)) * PITCH + at.y] = right[turn];
        }
        [ForceUnroll] for (int turn = 0; turn < LEFT_LOADS; turn++) {
            int2 at = place(turn, thread, TILE_M, LEFT_ALONG_LINES);
            if (hasLoad(turn, thread, TILE_M))
                shared[buffer + at.x * PITCH + at.y] = left[turn];
        }
    }
}

void run(int group, int thread) {
    int index = uint(group) / SPLITS;
    Tile tile = { group, tileBatch(index), tileRow(index), tileColumn(index) };
    int steps = stepCount(), first = uint(group) % SPLITS * steps;

    prepareLines(tile.batch, tile.row, thread);
    Step ahead[PREFETCH];
    [ForceUnroll] for (int turn = 0; turn < PREFETCH; turn++)
        if (turn < steps)
            ahead[turn].fetch(tile, first + turn, thread);

    Sums sums;
    sums.clear();
    for (int base = 0; base < steps; base += PREFETCH) {
        [ForceUnroll] for (int turn = 0; turn < PREFETCH; turn++) {
            int step = base + turn, buffer = uint(step) % BUFFERS * BUFFER_SIZE;
            if (turn == 0 || step < steps) {
                ahead[turn].share(buffer, thread);
                GroupMemoryBarrierWithGroupSync();
                if (step + PREFETCH < steps)
                    ahead[turn].fetch(tile, first + step + PREFETCH, thread);
                sums.multiply(buffer, thread);
                if (BUFFERS == 1)
                    GroupMemoryBarrierWithGroupSync();
            }
        }
    }
    if (BUFFERS > 1)
        GroupMemoryBarrierWithGroupSync();
    sums.drain(tile, thread);
    finishTile(tile, thread);
}
