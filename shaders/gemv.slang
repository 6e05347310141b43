// Matrix product with very few rows, bound by reading the weights once.
// DEPTH_THREADS neighbouring threads share COLUMNS columns and take turns at chunks of WIDTH along k.
//
// Generated: tileBatch(group), tileRow(group), tileRun(group), stepCount(), loadLeft and loadRight(batch, line, chunk,
// values), which give zero past the edges, and write(batch, row, run, sums), which applies the epilogue.
// When NORMALIZES, also loadNormalized: the row whose root mean square divides the sums.

#include "exchange.slang"
#include "prologue.slang"

static const int SHUFFLED = DEPTH_THREADS < SUBGROUP_SIZE ? DEPTH_THREADS : SUBGROUP_SIZE;
groupshared float sharedSums[THREADS / SHUFFLED][COLUMNS];

// The totals reach the first thread of each run, with one barrier for all the columns.
void addThreads(inout float sums[COLUMNS], int thread) {
    [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
        sums[j] = sumAcross<SHUFFLED>(sums[j], thread);
    if (SHUFFLED == DEPTH_THREADS)
        return;
    if (thread % SHUFFLED == 0)
        sharedSums[thread / SHUFFLED] = sums;
    GroupMemoryBarrierWithGroupSync();
    if (thread % DEPTH_THREADS == 0)
        [unroll] for (int other = 1; other < DEPTH_THREADS / SHUFFLED; other++)
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                sums[j] += sharedSums[thread / SHUFFLED + other][j];
}

void run(int group, int thread) {
    int batch = tileBatch(group), row = tileRow(group), run = tileRun(group) + thread / DEPTH_THREADS;
    prepareLines(batch, row, thread);
    float sums[COLUMNS], squares = 0.0;
    [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
        sums[j] = 0.0;
    for (int step = 0; step < stepCount(); step++) {
        [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
            int chunk = (step * UNROLL + turn) * DEPTH_THREADS + thread % DEPTH_THREADS;
            float left[WIDTH], right[WIDTH];
#if NORMALIZES
            loadNormalized(batch, row, chunk, left);
            [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
                squares += left[lane] * left[lane];
#endif
            loadLeft(batch, row, chunk, left);
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                loadRight(batch, run * COLUMNS + j, chunk, right);
                [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
                    sums[j] += left[lane] * right[lane];
            }
        }
    }
    addThreads(sums, thread);
#if NORMALIZES
    float scale = inverseRoot(sumAcross<DEPTH_THREADS>(squares, thread) / DEPTH + EPSILON);
    [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
        sums[j] *= scale;
#endif
    if (thread % DEPTH_THREADS == 0)
        write(batch, row, run, sums);
}
