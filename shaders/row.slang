// Row programs: reductions, softmax and norms. statistics.slang says how threads share a row.
//
// Generated: writeElements(row, chunk, elements, statistics) when PER_ELEMENT, or else writeRow(row, statistics).

#include "statistics.slang"
#include "prologue.slang"

void run(int group, int thread) {
    int row = group * ROWS_AT_ONCE + rowOf(thread);
    RowStep elements;
    Statistics statistics = reduceRow(row, thread, elements);
#if PER_ELEMENT
    for (int step = 0; step < rowStepCount(); step++) {
        if (!KEEPS_ROW)
            loadStep(row, step, thread, elements);
        [ForceUnroll] for (int turn = 0; turn < ROW_UNROLL; turn++)
            writeElements(row, chunkAt(step, turn, thread), elements.chunks[turn], statistics);
    }
#else
    if (placeInRow(thread) == 0)
        writeRow(row, statistics);
#endif
}
