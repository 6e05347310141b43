// Running folds. ROW_THREADS neighbouring threads share a row and walk it in steps, WIDTH neighbouring elements each.
//
// Generated: Total, identity(), combine(a, b), stepCount(), load(row, chunk, totals), write(row, chunk, totals).

#include "exchange.slang"

void run(int group, int thread) {
    int row = group * (THREADS / ROW_THREADS) + thread / ROW_THREADS;
    Total carry = identity();
    for (int step = 0; step < stepCount(); step++) {
        int chunk = step * ROW_THREADS + thread % ROW_THREADS;
        Total totals[WIDTH];
        load(row, chunk, totals);
        [ForceUnroll] for (int lane = 1; lane < WIDTH; lane++)
            totals[lane] = combine(totals[lane - 1], totals[lane]);

        // Each round doubles the run of threads whose total is known. Its upper half learns what came before.
        Total before = carry, whole = totals[WIDTH - 1];
        [ForceUnroll] for (int distance = 1; distance < ROW_THREADS; distance *= 2) {
            Total other = exchange(whole, thread, distance);
            if ((thread & distance) != 0)
                before = combine(before, other);
            whole = combine(whole, other);
        }
        [ForceUnroll] for (int lane = 0; lane < WIDTH; lane++)
            totals[lane] = combine(before, totals[lane]);
        write(row, chunk, totals);
        carry = combine(carry, whole);
    }
}
