// Attention with an online softmax: the scores never reach memory.
//
// A workgroup owns TILE_QUERIES queries of one head and walks the keys TILE_KEYS at a time. ROW_THREADS neighbouring
// threads share a query: each holds every ROW_THREADS-th score and every ROW_THREADS-th quad of the result.
// Queries, keys and values pass through shared memory in chunks of 16 bytes, one padded line each; the values take
// the keys' place. The two products are in attention_registers.slang and attention_cooperative.slang.
//
// Generated: tileHead(group), tileQuery(group), stepCount(), loadQuery, loadKey and loadValue(head, line, chunk),
// which give zero past the edges, bias(head, query, key), which is minus infinity there, and write(head, query, quad, sums).

#include "exchange.slang"

static const int ROW_GROUPS = THREADS / ROW_THREADS;
static const int QUERIES = TILE_QUERIES / ROW_GROUPS;
static const int KEYS = TILE_KEYS / ROW_THREADS;
static const int QUADS = VALUE_FEATURES / 4 / ROW_THREADS;
static const int KEY_PITCH = KEY_CHUNKS + 1;
static const int VALUE_PITCH = VALUE_CHUNKS + 1;
static const int KEY_LOADS = (TILE_KEYS * KEY_CHUNKS + THREADS - 1) / THREADS;
static const int VALUE_LOADS = (TILE_KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS;

groupshared uint4 sharedQueries[TILE_QUERIES * KEY_PITCH];
groupshared uint4 sharedLines[TILE_KEYS * (KEY_PITCH > VALUE_PITCH ? KEY_PITCH : VALUE_PITCH)];
groupshared int lastUsefulStep;

int queryOf(int thread, int i) { return thread / ROW_THREADS + i * ROW_GROUPS; }
int partOf(int thread, int j) { return thread % ROW_THREADS + j * ROW_THREADS; }

#if COOPERATIVE
#include "attention_cooperative.slang"
#else
#include "attention_registers.slang"
#endif

void shareLines<let LOADS : int, let CHUNKS : int>(uint4 loaded[LOADS], int thread) {
    [ForceUnroll] for (int turn = 0; turn < LOADS; turn++) {
        uint slot = turn * THREADS + thread;
        if (slot < TILE_KEYS * CHUNKS)
            sharedLines[slot / CHUNKS * (CHUNKS + 1) + slot % CHUNKS] = loaded[turn];
    }
}

// Whether any score of this step escapes the mask.
bool isUseful(float biases[QUERIES][KEYS], int step) {
    bool useful = false;
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            useful = useful || asuint(biases[i][j]) != (SIGN_BIT | INFINITY_BITS);
    GroupMemoryBarrierWithGroupSync();
    if (useful)
        InterlockedMax(lastUsefulStep, step);
    GroupMemoryBarrierWithGroupSync();
    return lastUsefulStep == step;
}

struct Softmax {
    float peak;   // of the whole row so far
    float total;  // of this thread's weights, relative to the peak

    // Turns scores into weights, and returns the factor for what was summed under the old peak.
    [mutating] float absorb(inout float scores[KEYS], int thread) {
        float next = peak;
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            next = max(next, scores[j]);
        [ForceUnroll] for (int distance = 1; distance < ROW_THREADS; distance *= 2)
            next = max(next, exchange(next, thread, distance));
        float decay = exp(peak - next);
        peak = next;
        total *= decay;
        [ForceUnroll] for (int j = 0; j < KEYS; j++) {
            scores[j] = exp(scores[j] - next);
            total += scores[j];
        }
        return decay;
    }
}

void run(int group, int thread) {
    static const float LOWEST = -3.402823466e38;
    int head = tileHead(group), firstQuery = tileQuery(group);
    [ForceUnroll] for (int base = 0; base < TILE_QUERIES * KEY_CHUNKS; base += THREADS) {
        uint line = uint(base + thread) / KEY_CHUNKS, chunk = uint(base + thread) % KEY_CHUNKS;
        if (line < TILE_QUERIES)
            sharedQueries[line * KEY_PITCH + chunk] = loadQuery(head, firstQuery + line, chunk);
    }
    if (SKIPS_MASKED && thread == 0)
        lastUsefulStep = -1;

    Softmax softmax[QUERIES];
    float4 sums[QUERIES][QUADS];
    [ForceUnroll] for (int i = 0; i < QUERIES; i++) {
        softmax[i] = { LOWEST, 0.0 };
        [ForceUnroll] for (int j = 0; j < QUADS; j++)
            sums[i][j] = 0.0;
    }

    for (int step = 0; step < stepCount(); step++) {
        int firstKey = step * TILE_KEYS;
        float biases[QUERIES][KEYS], scores[QUERIES][KEYS];
        [ForceUnroll] for (int i = 0; i < QUERIES; i++)
            [ForceUnroll] for (int j = 0; j < KEYS; j++)
                biases[i][j] = bias(head, firstQuery + queryOf(thread, i), firstKey + partOf(thread, j));
        if (SKIPS_MASKED && !isUseful(biases, step))
            continue;

        uint4 keys[KEY_LOADS], values[VALUE_LOADS];
        [ForceUnroll] for (int turn = 0; turn < KEY_LOADS; turn++) {
            uint slot = min(turn * THREADS + thread, TILE_KEYS * KEY_CHUNKS - 1);
            keys[turn] = loadKey(head, firstKey + slot / KEY_CHUNKS, slot % KEY_CHUNKS);
        }
        [ForceUnroll] for (int turn = 0; turn < VALUE_LOADS; turn++) {
            uint slot = min(turn * THREADS + thread, TILE_KEYS * VALUE_CHUNKS - 1);
            values[turn] = loadValue(head, firstKey + slot / VALUE_CHUNKS, slot % VALUE_CHUNKS);
        }

        shareLines<KEY_LOADS, KEY_CHUNKS>(keys, thread);
        GroupMemoryBarrierWithGroupSync();
        multiplyKeys(scores, thread);
        shareLines<VALUE_LOADS, VALUE_CHUNKS>(values, thread);
        [ForceUnroll] for (int i = 0; i < QUERIES; i++) {
            [ForceUnroll] for (int j = 0; j < KEYS; j++)
                scores[i][j] = scores[i][j] * SCALE + biases[i][j];
            float decay = softmax[i].absorb(scores[i], thread);
            [ForceUnroll] for (int j = 0; j < QUADS; j++)
                sums[i][j] *= decay;
        }
        multiplyValues(scores, sums, thread);
    }

    [ForceUnroll] for (int i = 0; i < QUERIES; i++) {
        float total = sumAcross<ROW_THREADS>(softmax[i].total, thread);
        // A row that is masked whole gives zeros, as in PyTorch.
        float scale = total == 0.0 ? 0.0 : 1.0 / total;
        [ForceUnroll] for (int j = 0; j < QUADS; j++)
            write(head, firstQuery + queryOf(thread, i), partOf(thread, j), sums[i][j] * scale);
    }
}
