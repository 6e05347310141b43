// The reductions of a row program. ROW_THREADS threads, ROW_SPACING apart, share a row and take turns at chunks of
// ROW_WIDTH elements. A short row stays in registers between stages (KEEPS_ROW); a long one is read again, ROW_UNROLL
// chunks at a time.
//
// Generated: Element, Statistics, STAGES, start(), rowStepCount(), loadRow(row, chunk, elements),
// accumulate(stage, row, chunk, elements, statistics) and merge(stage, statistics, thread, distance).

#include "exchange.slang"

static const int ROWS_AT_ONCE = THREADS / ROW_THREADS;

struct RowStep {
    Element chunks[ROW_UNROLL][ROW_WIDTH];
}

// Which of the workgroup's rows a thread has, and its place among that row's threads.
int rowOf(uint thread) { return ROW_SPACING > 1 ? thread % ROW_SPACING : thread / ROW_THREADS; }
int placeInRow(uint thread) { return thread / ROW_SPACING % ROW_THREADS; }

int chunkAt(int step, int turn, int thread) { return (step * ROW_UNROLL + turn) * ROW_THREADS + placeInRow(thread); }

void loadStep(int row, int step, int thread, out RowStep elements) {
    [ForceUnroll] for (int turn = 0; turn < ROW_UNROLL; turn++)
        loadRow(row, chunkAt(step, turn, thread), elements.chunks[turn]);
}

// Every thread of the workgroup must call it, and all those of a row get its statistics.
Statistics reduceRow(int row, int thread, inout RowStep elements) {
    if (KEEPS_ROW)
        loadStep(row, 0, thread, elements);
    Statistics statistics = start();
    [ForceUnroll] for (int stage = 0; stage < STAGES; stage++) {
        for (int step = 0; step < rowStepCount(); step++) {
            if (!KEEPS_ROW)
                loadStep(row, step, thread, elements);
            [ForceUnroll] for (int turn = 0; turn < ROW_UNROLL; turn++)
                accumulate(stage, row, chunkAt(step, turn, thread), elements.chunks[turn], statistics);
        }
        [ForceUnroll] for (int distance = 1; distance < ROW_THREADS; distance *= 2)
            merge(stage, statistics, thread, distance * ROW_SPACING);
    }
    return statistics;
}
