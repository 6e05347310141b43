// One-stage reductions whose results are neighbours in memory: pools, depthwise convolution, sums over an outer axis.
// A thread folds WIDTH neighbouring results. SLICES threads, spaced apart, share the axis that is reduced.
//
// Generated: Total, identity(), combine(a, b), stepCount(), accumulate(chunk, step, turn, slice, totals),
// write(chunk, totals).

#include "exchange.slang"

static const int CHUNKS = THREADS / SLICES;

void run(int group, int thread) {
    int chunk = group * CHUNKS + thread % CHUNKS, slice = thread / CHUNKS;
    Total totals[WIDTH];
    [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
        totals[lane] = identity();
    for (int step = 0; step < stepCount(); step++)
        [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++)
            accumulate(chunk, step, turn, slice, totals);
    [ForceUnroll] for (int distance = CHUNKS; distance < THREADS; distance *= 2)
        [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
            totals[lane] = combine(totals[lane], exchange(totals[lane], thread, distance));
    if (slice == 0)
        write(chunk, totals);
}
