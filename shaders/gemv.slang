// Matrix product with very few rows, bound by reading the weights once.
// DEPTH_THREADS neighbouring threads share COLUMNS columns and take turns at chunks of WIDTH along k.
//
// Generated: tileBatch(group), tileRow(group), tileRun(group), stepCount(), loadLeft and loadRight(batch, line, chunk,
// values), which give zero past the edges, and write(batch, row, run, sums), which applies the epilogue.

#include "exchange.slang"

void run(int group, int thread) {
    int batch = tileBatch(group), row = tileRow(group), run = tileRun(group) + thread / DEPTH_THREADS;
    float sums[COLUMNS];
    [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
        sums[j] = 0.0;
    for (int step = 0; step < stepCount(); step++) {
        [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
            int chunk = (step * UNROLL + turn) * DEPTH_THREADS + thread % DEPTH_THREADS;
            float left[WIDTH], right[WIDTH];
            loadLeft(batch, row, chunk, left);
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                loadRight(batch, run * COLUMNS + j, chunk, right);
                [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
                    sums[j] += left[lane] * right[lane];
            }
        }
    }
    [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
        sums[j] = sumAcross<DEPTH_THREADS>(sums[j], thread);
    if (thread % DEPTH_THREADS == 0)
        write(batch, row, run, sums);
}
