// Row programs whose rows lie along memory: reductions, softmax and norms.
// ROW_THREADS neighbouring threads share a row, and take turns at chunks of WIDTH elements. A short row stays in
// registers between stages (KEEPS_ROW); a long one is read again, UNROLL chunks at a time.
//
// Generated: Element, Statistics, STAGES, start(), stepCount(), load(row, chunk), accumulate(stage, ...),
// merge(stage, ...), and writeElements(...) or writeRow(...).

#include "exchange.slang"

int chunkAt(int step, int turn, int thread) { return (step * UNROLL + turn) * ROW_THREADS + thread % ROW_THREADS; }

void loadStep(int row, int step, int thread, out Element elements[UNROLL][WIDTH]) {
    [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++)
        load(row, chunkAt(step, turn, thread), elements[turn]);
}

void run(int group, int thread) {
    int row = group * (THREADS / ROW_THREADS) + thread / ROW_THREADS;
    Element elements[UNROLL][WIDTH];
    if (KEEPS_ROW)
        loadStep(row, 0, thread, elements);

    Statistics statistics = start();
    [ForceUnroll] for (int stage = 0; stage < STAGES; stage++) {
        for (int step = 0; step < stepCount(); step++) {
            if (!KEEPS_ROW)
                loadStep(row, step, thread, elements);
            [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++)
                accumulate(stage, chunkAt(step, turn, thread), elements[turn], statistics);
        }
        [ForceUnroll] for (int distance = 1; distance < ROW_THREADS; distance *= 2)
            merge(stage, statistics, thread, distance);
    }

#if PER_ELEMENT
    for (int step = 0; step < stepCount(); step++) {
        if (!KEEPS_ROW)
            loadStep(row, step, thread, elements);
        [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++)
            writeElements(row, chunkAt(step, turn, thread), elements[turn], statistics);
    }
#else
    if (thread % ROW_THREADS == 0)
        writeRow(row, statistics);
#endif
}
