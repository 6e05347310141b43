// Attention for one query at a time, as in decoding: bound by reading the cache, whose masked keys are not read.
//
// FEATURE_THREADS neighbouring threads share a key, eight features each. A workgroup takes UNROLL keys for each such
// run of threads in a step, and SPLITS workgroups take turns at the steps. The last of them to finish joins their
// results, as in split_k.slang.
//
// Generated: stepCount(), loadQuery(row, chunk, values), loadKey and loadValue(row, key, chunk, values), which
// give zero past the last feature, bias(row, key), write(row, quad, sums), and when SPLITS > 1, partialSums() and arrivals().

#include "exchange.slang"

static const int KEY_SLOTS = THREADS / FEATURE_THREADS;
static const int QUADS = FEATURE_THREADS * 2;
static const float LOWEST = -3.402823466e38;

// Weighted values and the sum of the weights, both relative to the greatest score.
struct Partial {
    float peak, total;
    float4 sums[2];

    [mutating] void rescale(float next) {
        float decay = exp(peak - next);
        peak = next;
        total *= decay;
        sums[0] *= decay;
        sums[1] *= decay;
    }

    [mutating] void absorb(Partial other) {
        float next = max(peak, other.peak);
        rescale(next);
        other.rescale(next);
        total += other.total;
        sums[0] += other.sums[0];
        sums[1] += other.sums[1];
    }
}

// Threads that agree on skipping a step must include all that exchange values in it.
bool anyNeighbour(bool useful) {
#if USES_SUBGROUPS && FEATURE_THREADS <= SUBGROUP_SIZE
    return WaveActiveAnyTrue(useful);
#else
    return true;
#endif
}

void absorbKeys(inout Partial partial, float query[8], int row, int firstKey, int thread) {
    float scores[UNROLL], keys[UNROLL][8], values[UNROLL][8];
    bool wanted[UNROLL], useful = false;
    [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
        scores[turn] = bias(row, firstKey + turn * KEY_SLOTS);
        wanted[turn] = asuint(scores[turn]) != (SIGN_BIT | INFINITY_BITS);
        useful = or(useful, wanted[turn]);
    }
    if (!anyNeighbour(useful))
        return;
    [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
        // Reading the first key again is cheaper than a branch, and its weight is zero.
        int key = wanted[turn] ? firstKey + turn * KEY_SLOTS : 0;
        loadKey(row, key, thread % FEATURE_THREADS, keys[turn]);
        loadValue(row, key, thread % FEATURE_THREADS, values[turn]);
    }
    float peak = partial.peak;
    [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
        float product = 0.0;
        [ForceUnroll] for (int lane = 0; lane < 8; lane++)
            product += query[lane] * keys[turn][lane];
        scores[turn] += sumAcross<FEATURE_THREADS>(product, thread) * SCALE;
        peak = max(peak, scores[turn]);
    }
    partial.rescale(peak);
    [ForceUnroll] for (int turn = 0; turn < UNROLL; turn++) {
        float weight = exp(scores[turn] - peak);
        partial.total += weight;
        [ForceUnroll] for (int lane = 0; lane < 8; lane++)
            partial.sums[lane / 4][lane % 4] += weight * values[turn][lane];
    }
}

// Joining within a subgroup is by shuffles. The rest takes one pass through shared memory.
static const int SHUFFLED = SUBGROUP_SIZE > FEATURE_THREADS ? SUBGROUP_SIZE : FEATURE_THREADS;
groupshared Partial sharedPartials[THREADS / SHUFFLED * FEATURE_THREADS];
groupshared uint arrivedBefore;

// The workgroup's result, in its first FEATURE_THREADS threads.
void joinKeySlots(inout Partial partial, int thread) {
    [ForceUnroll] for (int distance = FEATURE_THREADS; distance < SHUFFLED; distance *= 2) {
        Partial other;
        other.peak = exchange(partial.peak, thread, distance);
        other.total = exchange(partial.total, thread, distance);
        [ForceUnroll] for (int lane = 0; lane < 8; lane++)
            other.sums[lane / 4][lane % 4] = exchange(partial.sums[lane / 4][lane % 4], thread, distance);
        partial.absorb(other);
    }
    if (thread % SHUFFLED < FEATURE_THREADS)
        sharedPartials[thread / SHUFFLED * FEATURE_THREADS + thread % SHUFFLED] = partial;
    GroupMemoryBarrierWithGroupSync();
    if (thread < FEATURE_THREADS)
        [ForceUnroll] for (int other = 1; other < THREADS / SHUFFLED; other++)
            partial.absorb(sharedPartials[other * FEATURE_THREADS + thread]);
}

// Whether this workgroup was the last of its row, and so holds the whole result.
bool joinSplits(inout Partial partial, int group, int thread) {
#if SPLITS > 1
    int row = uint(group) / SPLITS;
    if (thread < FEATURE_THREADS) {
        publish(partialSums(), group * (QUADS + 1) + 2 * thread, partial.sums[0]);
        publish(partialSums(), group * (QUADS + 1) + 2 * thread + 1, partial.sums[1]);
    }
    if (thread == 0)
        publish(partialSums(), group * (QUADS + 1) + QUADS, float4(partial.peak, partial.total, 0.0, 0.0));
    synchronizePublished();
    if (thread == 0)
        arrivedBefore = countArrival(arrivals(), row, SPLITS);
    synchronizePublished();
    if (arrivedBefore != SPLITS - 1)
        return false;
    partial = { LOWEST, 0.0, { float4(0.0), float4(0.0) } };
    if (thread / FEATURE_THREADS < SPLITS) {
        int first = (row * SPLITS + thread / FEATURE_THREADS) * (QUADS + 1), quad = first + thread % FEATURE_THREADS * 2;
        float4 scale = readPublished(partialSums(), first + QUADS);
        partial = { scale.x, scale.y, { readPublished(partialSums(), quad), readPublished(partialSums(), quad + 1) } };
    }
    joinKeySlots(partial, thread);
#endif
    return true;
}

void run(int group, int thread) {
    int row = uint(group) / SPLITS, split = uint(group) % SPLITS;
    float query[8];
    loadQuery(row, thread % FEATURE_THREADS, query);
    Partial partial = { LOWEST, 0.0, { float4(0.0), float4(0.0) } };
    for (int step = 0; step < stepCount(); step++)
        absorbKeys(partial, query, row, (step * SPLITS + split) * UNROLL * KEY_SLOTS + thread / FEATURE_THREADS, thread);
    joinKeySlots(partial, thread);
    if (joinSplits(partial, group, thread) && thread < FEATURE_THREADS) {
        float scale = partial.total == 0.0 ? 0.0 : 1.0 / partial.total;
        write(row, 2 * thread, partial.sums[0] * scale);
        write(row, 2 * thread + 1, partial.sums[1] * scale);
    }
}
