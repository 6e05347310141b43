// A row program that runs inside the loader of its one reader, in place of a dispatch of its own.
// A kernel calls prepareLines before it loads. Its generated loader calls foldWindow or statisticsOf.

#if defined(WINDOW_TAPS)

// A depthwise convolution or a pool: the thread that loads a chunk folds the window of each of its elements.
//
// Generated: Total, identity(), addTap(batch, line, chunk, step, turn, totals).

Total[WINDOW_WIDTH] foldWindow(int batch, int line, int chunk) {
    Total totals[WINDOW_WIDTH];
    [ForceUnroll] for (int lane = 0; lane < WINDOW_WIDTH; lane++)
        totals[lane] = identity();
    for (int step = 0; step < WINDOW_TAPS / WINDOW_UNROLL; step++)
        [ForceUnroll] for (int turn = 0; turn < WINDOW_UNROLL; turn++)
            addTap(batch, line, chunk, step, turn, totals);
    return totals;
}

#endif
#if defined(PREPARED_LINES)

// A norm or a softmax: the workgroup first reduces each of its lines, and the loader then applies the statistics.
//
// Generated: what statistics.slang needs, and rowAt(batch, line).

#include "statistics.slang"

groupshared Statistics lineStatistics[PREPARED_LINES];

Statistics statisticsOf(uint line) { return lineStatistics[line % PREPARED_LINES]; }

void prepareLines(int batch, int first, int thread) {
    for (int base = 0; base < PREPARED_LINES; base += ROWS_AT_ONCE) {
        int line = base + rowOf(thread);
        RowStep elements;
        Statistics statistics = reduceRow(rowAt(batch, first + min(line, PREPARED_LINES - 1)), thread, elements);
        if (placeInRow(thread) == 0 && line < PREPARED_LINES)
            lineStatistics[line] = statistics;
    }
    GroupMemoryBarrierWithGroupSync();
}

#else

void prepareLines(int batch, int first, int thread) {}

#endif
