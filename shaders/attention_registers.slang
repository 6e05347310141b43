// The two products of attention.slang in true float32. A chunk is four floats.
// Each ends with a barrier, after which `sharedLines` is free.

static const int WEIGHT_PITCH = TILE_KEYS + 4;
groupshared float sharedWeights[TILE_QUERIES * WEIGHT_PITCH];

void multiplyKeys(out float scores[QUERIES][KEYS], int thread) {
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            scores[i][j] = 0.0;
    [unroll] for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
        float4 queries[QUERIES];
        [ForceUnroll] for (int i = 0; i < QUERIES; i++)
            queries[i] = asfloat(sharedQueries[queryOf(thread, i) * KEY_PITCH + chunk]);
        [ForceUnroll] for (int j = 0; j < KEYS; j++) {
            float4 key = asfloat(sharedLines[partOf(thread, j) * KEY_PITCH + chunk]);
            [ForceUnroll] for (int i = 0; i < QUERIES; i++)
                [ForceUnroll] for (int k = 0; k < 4; k++)
                    scores[i][j] += queries[i][k] * key[k];
        }
    }
    GroupMemoryBarrierWithGroupSync();
}

void multiplyValues(float weights[QUERIES][KEYS], inout float4 sums[QUERIES][QUADS], int thread) {
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            sharedWeights[queryOf(thread, i) * WEIGHT_PITCH + partOf(thread, j)] = weights[i][j];
    GroupMemoryBarrierWithGroupSync();
    for (int base = 0; base < TILE_KEYS; base += 8)
        [ForceUnroll] for (int turn = 0; turn < 8; turn++)
            [ForceUnroll] for (int j = 0; j < QUADS; j++) {
                float4 value = asfloat(sharedLines[(base + turn) * VALUE_PITCH + partOf(thread, j)]);
                [ForceUnroll] for (int i = 0; i < QUERIES; i++)
                    sums[i][j] += sharedWeights[queryOf(thread, i) * WEIGHT_PITCH + base + turn] * value;
            }
    GroupMemoryBarrierWithGroupSync();
}
