// The way from a tile's sums to the epilogue.
// When SPLITS workgroups share a tile, each leaves its sums in memory and counts itself in. The last to arrive adds
// them in a fixed order, so nobody waits and the result does not depend on timing.
//
// Generated when SPLITS > 1: partialSums(), and arrivals(), which is zero before and after the dispatch.

static const int TILE_QUADS = TILE_M * TILE_N / 4;

void writeQuad(Tile tile, int row, int quad, float4 sums) {
    write(tile.batch, tile.row + row, uint(tile.column) / 4 + quad, sums);
}

#if SPLITS == 1

void finishQuad(Tile tile, int row, int quad, float4 sums) { writeQuad(tile, row, quad, sums); }
void finishTile(Tile tile, int thread) {}

#else

void finishQuad(Tile tile, int row, int quad, float4 sums) {
    publish(partialSums(), tile.group * TILE_QUADS + row * (TILE_N / 4) + quad, sums);
}

void finishTile(Tile tile, int thread) {
    int index = uint(tile.group) / SPLITS;
    synchronizePublished();
    if (thread == 0)
        shared[0].x = countArrival(arrivals(), index, SPLITS);
    synchronizePublished();
    if (shared[0].x != SPLITS - 1)
        return;
    [ForceUnroll] for (int first = 0; first < TILE_QUADS; first += THREADS) {
        uint quad = first + thread;
        if (quad < TILE_QUADS) {
            float4 sums = 0.0;
            [ForceUnroll] for (int split = 0; split < SPLITS; split++)
                sums += readPublished(partialSums(), (index * SPLITS + split) * TILE_QUADS + quad);
            writeQuad(tile, quad / (TILE_N / 4), quad % (TILE_N / 4), sums);
        }
    }
}

#endif

// Adds the SLICES copies of ROWS lines of sums in shared memory. Line i belongs to row `first + i / RUN * STRIDE + i % RUN`.
static const int SUM_PITCH = TILE_N / 4 + 1;
void finishLines<let ROWS : int, let RUN : int, let STRIDE : int>(Tile tile, int first, int thread) {
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int base = 0; base < ROWS * TILE_N / 4; base += THREADS) {
        uint line = uint(base + thread) / (TILE_N / 4), quad = uint(base + thread) % (TILE_N / 4);
        if (line < ROWS) {
            float4 sums = asfloat(shared[line * SUM_PITCH + quad]);
            [ForceUnroll] for (int slice = 1; slice < SLICES; slice++)
                sums += asfloat(shared[(slice * ROWS + line) * SUM_PITCH + quad]);
            finishQuad(tile, first + line / RUN * STRIDE + line % RUN, quad, sums);
        }
    }
    GroupMemoryBarrierWithGroupSync();
}
