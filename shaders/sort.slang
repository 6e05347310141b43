// A bitonic sort of integer keys in shared memory. A workgroup holds TILE keys: one block of BLOCK, or several.
// Equal keys keep their order, and the padding, which has the greatest key, stays at the end.
//
// Generated: Key, load(block, position), write(block, position, source).

groupshared Key keys[TILE];
groupshared int sources[TILE];

void orderPair(int low, int high) {
    Key first = keys[low], second = keys[high];
    int firstSource = sources[low], secondSource = sources[high];
    if (first > second || (first == second && firstSource > secondSource)) {
        keys[low] = second;
        keys[high] = first;
        sources[low] = secondSource;
        sources[high] = firstSource;
    }
}

void run(int group, int thread) {
    int firstBlock = group * (TILE / BLOCK);
    for (int slot = thread; slot < TILE; slot += THREADS) {
        keys[slot] = load(firstBlock + slot / BLOCK, slot % BLOCK);
        sources[slot] = slot % BLOCK;
    }
    for (int span = 2; span <= BLOCK; span *= 2) {
        for (int distance = span / 2; distance > 0; distance /= 2) {
            GroupMemoryBarrierWithGroupSync();
            for (int pair = thread; pair < TILE / 2; pair += THREADS) {
                int low = 2 * pair - (pair & distance - 1);
                // The first round of a span compares mirror images, so that every comparison is ascending.
                orderPair(low, low ^ (2 * distance == span ? span - 1 : distance));
            }
        }
    }
    GroupMemoryBarrierWithGroupSync();
    for (int slot = thread; slot < TILE; slot += THREADS)
        write(firstBlock + slot / BLOCK, slot % BLOCK, sources[slot]);
}
